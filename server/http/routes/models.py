"""What is served, and how."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from galley import __version__
from galley.server.core.errors import ApiError
from galley.server.core.types import Json
from galley.server.http.replies import json_reply
from galley.server.http.state import state_of

router = APIRouter(tags=["Models"])


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    cards = await _cards(request)
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_reply({"object": "list", "data": cards} | page)


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, request: Request) -> Response:
    cards = {card["id"]: card for card in await _cards(request)}
    if model not in cards:
        message = f"The model `{model}` does not exist. This server has: {', '.join(cards)}."
        raise ApiError(404, message, code="model_not_found", param="model")
    return json_reply(cards[model])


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


async def _cards(request: Request) -> list[Json]:
    """With the fields of OpenAI's SDK, Anthropic's and Mistral's."""
    gateway = state_of(request).loaded()
    cards, facts = await gateway.backend.models(), gateway.backend.facts
    # Each of the last two takes only its own word here.
    kind = "model" if "anthropic-version" in request.headers else "base"
    capabilities = {
        "completion_chat": "generate" in facts.tasks,
        "vision": facts.sees_images,
        "ocr": gateway.recipe.ocr is not None,
    }
    for card in cards:
        created = datetime.fromtimestamp(card["created"], UTC)
        card |= {"type": kind, "display_name": card["id"], "created_at": created}
        card["max_input_tokens"] = card["max_tokens"] = card["max_model_len"]
        if kind == "base":
            card |= {"capabilities": capabilities, "max_context_length": card["max_model_len"]}
    return cards
