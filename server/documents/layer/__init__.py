"""What a PDF's page says by itself, placed on the drawn page. This runs in worker processes."""

import pypdfium2 as pdfium
from PIL import Image

from galley.server.documents.layer import annotations, artwork, visibility, words
from galley.server.documents.layer.canvas import Canvas
from galley.server.documents.layer.characters import Characters
from galley.server.documents.layer.contents import Contents, Layer, Word
from galley.server.documents.layer.rules import Rules

__all__ = ["Contents", "Layer", "Word", "read"]


def read(page: pdfium.PdfPage, image: Image.Image, quarter_turns: int) -> Layer:
    """`image` is PDFium's own drawing of `page`, which must not be drawn again afterwards."""
    canvas = Canvas(page, image, quarter_turns)
    characters = Characters(canvas)
    sight = visibility.look(canvas, characters, words.split(characters))
    contents, hidden = words.gather(characters, sight)
    if contents.words or contents.garbled:
        contents.rules = Rules(sight.bare)
        contents.struck = artwork.struck(sight.bare, contents.words)
        contents.artwork = artwork.details(sight.bare)
    annotations.add(canvas, contents)
    return Layer.of(contents, hidden)
