"""What a PDF's page says by itself, placed on the drawn page. This runs in worker processes."""

import pypdfium2 as pdfium
from PIL import Image

from galley.server.documents.layer import annotations, artwork, visibility, words
from galley.server.documents.layer.canvas import Canvas
from galley.server.documents.layer.characters import Characters
from galley.server.documents.layer.contents import Contents, Layer, Word

__all__ = ["Contents", "Layer", "Word", "read"]


def read(page: pdfium.PdfPage, image: Image.Image, quarter_turns: int) -> Layer:
    """`image` is PDFium's own drawing of `page`, which must not be drawn again afterwards."""
    canvas = Canvas(page, image, quarter_turns)
    characters = Characters(canvas)
    spans = words.split(characters)
    sight = visibility.look(canvas, characters, spans)
    contents, hidden = words.gather(characters, spans, sight)
    if contents.words:
        contents.struck = artwork.struck(sight.bare, contents.words)
        contents.artwork = artwork.details(sight.bare)
    annotations.add(canvas, contents)
    return Layer.of(contents, hidden)
