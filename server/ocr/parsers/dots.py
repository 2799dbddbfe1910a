"""dots.ocr's JSON: a list of `{"bbox": [x1, y1, x2, y2], "category": NAME, "text": MARKDOWN}`.

It is read field by field, since a reply that was cut off or has one bad quote is no JSON.
"""

import json
import math
import re
from collections.abc import Iterator

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import markdown
from galley.server.ocr.parsers.blocks import Block, Kind
from galley.server.ocr.parsers.escaping import formula, printable

# Boxes are in pixels of the picture after the model's processor has fitted it to its patches.
PATCH, MIN_PIXELS, MAX_PIXELS = 28, 3136, 11_289_600

_FIELD = re.compile(
    r"""
      "(?P<key>bbox)" \s*:\s* \[ (?P<corners> [^\[\]"]* ) \]
    | "(?P<name>category|text)" \s*:\s* " (?P<text> (?:\\.|[^\\])*? )
      (?: " (?= \s* (?: \}\s*[,\]{`] | ,\s*"\w+"\s*: | (?: \} | ,(?:\s*"\w*"?)? )? \s*\Z ) )
        | (?:\\(?:u[0-9a-fA-F]{0,3})?)? \Z )
    """,
    re.VERBOSE | re.DOTALL,
)
_IS_JSON = re.compile(r"\s*(?:```json\s*)?\[\s*(?:\{|\]|\Z)")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_CORNER = re.compile(r"\s*(-?[0-9]{1,6})(?:\.[0-9]*)?\s*")
_DELIMITED = re.compile(r"\\[(\[].*\\[)\]]", re.DOTALL)
_KINDS: dict[str, Kind] = {
    "Caption": "caption",
    "Formula": "equation",
    "List-item": "list",
    "Page-footer": "footer",
    "Page-header": "header",
    "Picture": "image",
    "Section-header": "title",
    "Table": "table",
    "Title": "title",
}


def parse(output: str, size: Size) -> list[Block]:
    cells = list(_cells(output))
    if not cells and not _IS_JSON.match(output):
        return markdown.parse(output, size)
    return [block for cell in cells for block in _blocks(cell, size)]


def _cells(output: str) -> Iterator[dict[str, str]]:
    cell: dict[str, str] = {}
    end = 0
    for field in _FIELD.finditer(output):
        key = field["key"] or field["name"]
        if cell and (key in cell or "{" in output[end : field.start()]):
            yield cell
            cell = {}
        cell[key] = field["corners"] if field["key"] else _decoded(field["text"])
        end = field.end()
    if cell:
        yield cell


def _decoded(text: str) -> str:
    """A backslash that begins no escape is LaTeX's, and stays."""
    return printable(_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text))


def _blocks(cell: dict[str, str], size: Size) -> list[Block]:
    category, text = cell.get("category", ""), cell.get("text", "").strip()
    kind = _KINDS.get(category, "text")
    corners = [_CORNER.fullmatch(corner) for corner in cell.get("bbox", "").split(",")]
    numbers = [int(corner[1]) for corner in corners if corner]
    box = Box(*numbers).resized(_fitted(size), size) if len(numbers) == len(corners) == 4 else None
    if kind == "equation" and text and "$" not in text and not _DELIMITED.match(text):
        return [Block(kind, box, formula(text))]
    return markdown.region(text, kind, [box] if box else [], 1 if category == "Title" else 2)


def _fitted(size: Size) -> Size:
    width, height = (max(round(side / PATCH), 1) for side in size)
    area = math.prod(size)
    if width * height * PATCH**2 > MAX_PIXELS:
        width, height = (max(int(side * math.sqrt(MAX_PIXELS / area) / PATCH), 1) for side in size)
    elif width * height * PATCH**2 < MIN_PIXELS:
        width, height = (math.ceil(side * math.sqrt(MIN_PIXELS / area) / PATCH) for side in size)
    return width * PATCH, height * PATCH
