"""Chandra's HTML: `<div data-bbox="x1 y1 x2 y2" data-label="NAME">` around each block."""

import re

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import markup
from galley.server.ocr.parsers.blocks import Block, Kind

_DIV = re.compile(r"<(/?)div(\s[^<>]*)?>")
_CUT_TAG = re.compile(r"<[a-z0-9]+\s[^<>=]*=[^<>]*\Z|<(?:div|img|input|math)\s[^<>]*\Z")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]*)?")
_KINDS: dict[str, Kind] = {
    "Bibliography": "references",
    "Caption": "caption",
    "Diagram": "image",
    "Equation-Block": "equation",
    "Figure": "image",
    "Image": "image",
    "List-Group": "list",
    "Page-Footer": "footer",
    "Page-Header": "header",
    "Section-Header": "title",
    "Table": "table",
}


def parse(output: str, size: Size, scale: int = 1024) -> list[Block]:
    preamble, *rest = _DIV.split(_CUT_TAG.sub("", output))
    regions = [("", [preamble])]
    depth = 0
    for closing, attributes, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if closing:
            depth = max(depth - 1, 0)
            is_new = not depth
        else:
            # A label begins a block even where a closing tag is missing.
            is_new = not depth or "data-label" in (attributes or "")
            depth = 1 if is_new else depth + 1
        if is_new:
            regions.append((attributes or "", [text]))
        else:
            regions[-1][1].append(f"<p>{text}")
    return [
        block
        for attributes, texts in regions
        for block in _blocks(attributes, "".join(texts), size, scale)
    ]


def parse_2(output: str, size: Size) -> list[Block]:
    return parse(output, size, 1000)


def _blocks(attributes: str, html: str, size: Size, scale: int) -> list[Block]:
    label = markup.attribute(attributes, "data-label") or ""
    numbers = _NUMBER.findall(markup.attribute(attributes, "data-bbox") or "")
    corners = [int(float(number[:9])) for number in numbers]
    box = Box.scaled(corners, scale, size) if len(corners) == 4 else None
    kind = _KINDS.get(label, "text")
    if label == "Blank-Page":  # Its content describes the blank page.
        return []
    blocks = markup.blocks(html, "text" if kind in ("image", "table") else kind, box)
    if box and (kind == "image" or (kind == "table" and not blocks)):
        return [Block(kind, box), *blocks]
    return blocks
