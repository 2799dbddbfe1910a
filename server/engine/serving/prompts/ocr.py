"""Puts a chat request into the one form that an OCR model was trained on."""

from itertools import groupby
from typing import Any

from galley.recipes import Ocr
from galley.server.core.errors import invalid
from galley.server.core.images import from_pixels
from galley.server.core.types import Pixels
from galley.server.engine.base.images import TakesArrays
from galley.server.engine.serving import threads

Message = dict[str, Any]


async def showing(pixels: Pixels, renderer: Any) -> list[Message]:
    """A conversation of one picture."""
    image: Any = pixels
    if not isinstance(renderer.get_mm_processor().info, TakesArrays):
        image = await threads.run(from_pixels, pixels)
    return [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}]


def arrange(messages: list[Message], ocr: Ocr) -> list[Message]:
    """Each user turn as its images and one text, by default the recipe's. Returns a copy."""
    images = sum(_is_image(part) for message in messages for part in _parts(message))
    if images > ocr.max_images:
        raise invalid(
            f"This model takes at most {ocr.max_images} images in a request; got {images}. "
            "Send them in several requests, or as one document to /v1/ocr.",
            param="messages",
            code="too_many_images",
        )
    task = (images > 1 and ocr.multi_image_prompt) or ocr.prompt
    arranged = []
    for from_user, group in groupby(messages, lambda message: message.get("role") == "user"):
        run = list(group)
        # Some clients send the image and its instruction as two messages.
        for turn in [run] if from_user else [[message] for message in run]:
            arranged += _turn(turn, task if from_user else "", ocr)
    return arranged


def _turn(messages: list[Message], task: str, ocr: Ocr) -> list[Message]:
    placeholder = ocr.placeholder or ""
    images, texts, others = [], [], []
    for part in (part for message in messages for part in _parts(message)):
        if _is_image(part):
            images.append(part)
        elif (text := _text(part)) is None:
            others.append(part)
        elif text:
            texts.append(text)
    text, tag = "\n".join(texts), placeholder.strip()
    written = text.count(tag) if tag else 0
    if written > len(images):
        raise invalid(
            f"A message has {written} {tag} placeholders but {len(images)} images. "
            "Leave the placeholders out: each image gets its own.",
            param="messages",
        )
    if not images:
        return messages
    if not text.replace(tag, "").strip():
        text, written = task, 0
    text = placeholder * (len(images) - written) + text
    words = [{"type": "text", "text": text}] if text else []
    ordered = [*words, *images] if ocr.prompt_first else [*images, *words]
    return [messages[0] | {"content": [*ordered, *others]}]


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [] if content is None else [content]


def _is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    # vLLM goes by a part's keys when it has no type.
    kind = part.get("type")
    return (
        "image_url" in part if kind is None else kind in ("input_image", "image_url", "image_pil")
    )


def _text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        part = part.get("text")
    return part if isinstance(part, str) else None
