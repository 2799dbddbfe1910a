"""What is served, and how."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from galley import __version__
from galley.server.core.errors import ApiError
from galley.server.core.types import Json
from galley.server.gateway import Gateway
from galley.server.http.replies import json_reply
from galley.server.http.state import state_of

router = APIRouter(tags=["Models"])

_MISTRALS = ("capabilities", "max_context_length")


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return listing(request, await cards_of(state_of(request).loaded()))


def listing(request: Request, cards: list[Json]) -> Response:
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_reply({"object": "list", "data": [for_client(request, c) for c in cards]} | page)


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, request: Request) -> Response:
    cards = {card["id"]: card for card in await cards_of(state_of(request).loaded())}
    if model not in cards:
        message = f"The model `{model}` does not exist. This server has: {', '.join(cards)}."
        raise ApiError(404, message, code="model_not_found", param="model")
    return json_reply(for_client(request, cards[model]))


@router.get("/v1/recipe")
async def recipe(request: Request) -> Response:
    """Every value in force, and where it comes from."""
    return json_reply(state_of(request).loaded().describe())


@router.get("/version")
async def version(request: Request) -> Response:
    """`version` is vLLM's, as under `vllm serve`."""
    return json_reply(
        {"version": state_of(request).loaded().backend.version, "galley": __version__}
    )


async def cards_of(gateway: Gateway) -> list[Json]:
    """With the fields of OpenAI's SDK, Anthropic's and Mistral's."""
    cards, facts = await gateway.backend.models(), gateway.backend.facts
    capabilities = {
        "completion_chat": "generate" in facts.tasks,
        "vision": facts.sees_images,
        "ocr": gateway.recipe.ocr is not None,
    }
    for card in cards:
        created = datetime.fromtimestamp(card["created"], UTC)
        card |= {"type": "base", "display_name": card["id"], "created_at": created}
        card["max_input_tokens"] = card["max_tokens"] = card["max_model_len"]
        card |= {"capabilities": capabilities, "max_context_length": card["max_model_len"]}
    return cards


def for_client(request: Request, card: Json) -> Json:
    """Anthropic's SDK has its own `type` and `capabilities`."""
    if "anthropic-version" not in request.headers:
        return card
    return {key: card[key] for key in card if key not in _MISTRALS} | {"type": "model"}
