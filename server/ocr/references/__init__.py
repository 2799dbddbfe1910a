"""The text that a model is expected to write for a page, made from the PDF's own words.

The engine drafts from it and the model verifies each token, so it changes only the speed. That is
why hidden text, which must never reach a reply, may be in it. This runs in worker processes.
"""

from galley.server.documents.geometry import Box
from galley.server.documents.layer import Layer, Word
from galley.server.ocr.references import grids, layout
from galley.server.ocr.references.scaffolds import SCAFFOLDS
from galley.server.ocr.references.writers import WRITERS

# More than a model writes for one picture.
MAX_WORDS = 8_000
MAX_CHARACTERS = 40_000


def write(output_format: str, layer: Layer | None, area: Box) -> str:
    """For the picture of `area`, which is the whole page or a part of it."""
    size = area.width, area.height
    words = _within(layer.words, area)[:MAX_WORDS] if layer else []
    blocks = layout.labelled(grids.with_tables(layout.paragraphs(words)), size)
    shown = WRITERS[output_format](blocks, size) if blocks else ""
    hidden = f" {layer.hidden}" if layer and layer.hidden else ""
    return (shown + hidden)[:MAX_CHARACTERS] + SCAFFOLDS[output_format]


def _within(words: list[Word], area: Box) -> list[Word]:
    inside = [
        word
        for word in words
        if area.left <= word.box.left < area.right and area.top < word.box.bottom <= area.bottom
    ]
    if area.left == area.top == 0:
        return inside
    return [word._replace(box=word.box.moved(-area.left, -area.top)) for word in inside]
