"""Mistral's annotations: a chat model fills the caller's JSON schema from what was read."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from galley.server.core.errors import TOO_LONG, ApiError, invalid
from galley.server.core.types import Json
from galley.server.ocr import schema

DOCUMENT, FIGURES = "document_annotation_format", "bbox_annotation_format"
# The document's annotation also sees its first figures, as Mistral's does.
FIGURES_SHOWN = 8
_MAX_TOKENS = {DOCUMENT: 16_384, FIGURES: 4096}
_TASKS = {
    DOCUMENT: "Extract the information from the document above.",
    FIGURES: "Describe this figure, which was cut from a document.",
}


@dataclass(frozen=True)
class ChatModel:
    """A served model that can follow instructions."""

    name: str
    chat: Callable[[Json, str], Awaitable[Json]]  # As `Gateway.chat`.
    max_images: int = 0  # In one request.


class Annotator:
    """Serves one request, and does nothing if that asks for no annotation."""

    def __init__(self, options: schema.Options, models: Sequence[ChatModel], name: str) -> None:
        self._prompt = options.document_annotation_prompt
        self._name = name
        self._asked = {
            field: (_choose(models, field), _json_schema(given, field))
            for field in (DOCUMENT, FIGURES)
            if (given := getattr(options, field)) is not None
        }
        if self._prompt and DOCUMENT not in self._asked:
            message = f"document_annotation_prompt needs a {DOCUMENT} with it."
            raise invalid(message, param=DOCUMENT, code="missing_required_parameter")
        room = self._asked[DOCUMENT][0].max_images if DOCUMENT in self._asked else 0
        self._room = min(room, FIGURES_SHOWN)
        self._shown: dict[str, str | None] = {}

    async def check(self) -> None:
        """Have the engine compile each schema, so that a bad one costs no page."""
        for field in self._asked:
            await self._generate(field, [], "schema", max_tokens=1)

    def wants_crops(self, page: schema.OcrPage) -> bool:
        """Takes pages in order."""
        shown = page.images[: self._room - len(self._shown)]
        self._shown |= dict.fromkeys(image.id for image in shown)
        return bool(shown) or FIGURES in self._asked

    async def figures(self, page: schema.OcrPage, crops: Sequence[str | None]) -> None:
        for image, crop in zip(page.images, crops, strict=True):
            if image.id in self._shown:
                self._shown[image.id] = crop
            if FIGURES in self._asked:
                image.image_annotation = crop and await self._fill(
                    FIGURES, [_image(crop)], image.id
                )

    async def document(self, reply: schema.OcrResponse) -> None:
        if DOCUMENT not in self._asked:
            return
        parts = [_text("\n\n".join(map(_whole_page, reply.pages)))]
        for name, crop in self._shown.items():
            parts += [_text(f"{name}:"), _image(crop)] if crop else []
        reply.document_annotation = await self._fill(DOCUMENT, parts, "document")

    async def _fill(self, field: str, parts: list[Json], subject: str) -> str:
        choice = await self._generate(field, parts, subject, _MAX_TOKENS[field])
        content: str | None = choice["message"].get("content")
        if choice["finish_reason"] != "stop" or not content:
            raise invalid(
                f"{self._asked[field][0].name} did not finish the annotation of `{subject}`. "
                "Bound the schema's texts and lists with maxLength and maxItems, or choose fewer "
                "pages.",
                param=field,
                code="unfinished_annotation",
            )
        return content.strip()

    async def _generate(self, field: str, parts: list[Json], subject: str, max_tokens: int) -> Json:
        model, wanted = self._asked[field]
        task = (field == DOCUMENT and self._prompt) or _TASKS[field]
        # The grammar holds the reply to the schema, but does not show its descriptions.
        shown = json.dumps(wanted["schema"], ensure_ascii=False)
        lines = [task, wanted.get("description"), f"Answer in JSON, with this schema: {shown}"]
        instruction = _text("\n".join(str(line) for line in lines if line))
        held = {"name": "annotation", "schema": wanted["schema"]}
        body = {
            "model": model.name,
            "messages": [{"role": "user", "content": [*parts, instruction]}],
            "response_format": {"type": "json_schema", "json_schema": held},
            "temperature": 0,
            "reasoning_effort": "none",
            "max_tokens": max_tokens,
        }
        try:
            reply = await model.chat(body, f"{self._name}-annotation-{subject}")
        except ApiError as error:
            if error.status not in (400, 413):
                raise
            hint = " `pages` can choose fewer." if error.code == TOO_LONG else ""
            message = f"{model.name} refused the annotation: {error.message}{hint}"
            raise ApiError(error.status, message, code=error.code, param=field) from None
        choice: Json = reply["choices"][0]
        return choice


def _choose(models: Sequence[ChatModel], field: str) -> ChatModel:
    for model in models:
        if model.max_images or field == DOCUMENT:
            return model
    kind = "chat model that sees images" if field == FIGURES else "chat model"
    raise invalid(
        f"{field} needs a {kind}, and none is served. Serve one beside the OCR model: "
        "galley serve OCR_MODEL Qwen/Qwen3-VL-4B-Instruct.",
        param=field,
        code="unsupported_parameter",
    )


def _json_schema(given: Json, field: str) -> Json:
    inner = given.get("json_schema")
    if (
        given.get("type") not in (None, "json_schema")
        or not isinstance(inner, dict)
        or not isinstance(inner.get("schema"), dict)
    ):
        form = '{"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}'
        raise invalid(f"{field} must be {form}.", param=field)
    return inner


def _whole_page(page: schema.OcrPage) -> str:
    """With what the request had moved out of the Markdown."""
    text = page.markdown
    for table in page.tables:
        text = text.replace(f"[{table.id}]({table.id})", table.content, 1)
    return "\n\n".join(
        filter(None, (f"<!-- page {page.index + 1} -->", page.header, text, page.footer))
    )


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
