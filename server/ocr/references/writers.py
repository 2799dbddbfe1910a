"""Writes a page's blocks as a model of each output format would."""

import re
from collections.abc import Callable
from itertools import groupby

from galley.server.documents.geometry import Size
from galley.server.ocr.references.layout import BULLET, Block, Kind

# What a model's box adds to the words' own, in ems: left, top, right and bottom.
Margins = tuple[float, float, float, float]
_DOCTAGS_MARGINS: Margins = (0.03, -0.1, 0.28, 0)
_GROUNDING_MARGINS: Margins = (0.21, 0.23, 0.04, 0)

_TAGS: dict[Kind, str] = {
    "text": "text",
    "heading": "section_header_level_1",
    "item": "list_item",
    "caption": "caption",
    "header": "page_header",
    "footer": "page_footer",
    "table": "otsl",
}
_LABELS: dict[Kind, str] = {"heading": "sub_title", "caption": "image_caption", "table": "table"}
_PLAIN = str.maketrans({"’": "'", "‘": "'", "“": '"', "”": '"', "–": "-", "—": "-"})
_INNER_HYPHEN = re.compile(r"(?<=[a-zA-Z])-(?=\w)")


def doctags(blocks: list[Block], size: Size) -> str:
    parts = []
    for kind, group in groupby(blocks, lambda block: block.kind):
        elements = "".join(_element(block, size) for block in group)
        parts.append(
            f"<unordered_list>{elements}</unordered_list>\n" if kind == "item" else elements
        )
    return f"<doctag>{''.join(parts)}</doctag>"


def grounding(blocks: list[Block], size: Size) -> str:
    """DeepSeek-OCR leaves out headers and footers, and writes a space after a word's hyphen."""
    parts = []
    for block in blocks:
        if block.kind not in ("header", "footer"):
            label, text = _LABELS.get(block.kind, "text"), _markdown(block)
            if block.kind != "table":
                text = _INNER_HYPHEN.sub("- ", text)
            if block.kind == "caption":
                text = f"<center>{text} </center>"
            box = _corners(block, size, 999, _GROUNDING_MARGINS)
            parts.append(f"<|ref|>{label}<|/ref|><|det|>[{box}]<|/det|>\n{text}")
    return "  \n\n".join(parts)


def det(blocks: list[Block], size: Size) -> str:
    labels = _LABELS | {"heading": "title", "header": "header", "footer": "footer"}
    return "\n".join(
        f"<|det|>{labels.get(block.kind, 'text')} {_corners(block, size, 999, _GROUNDING_MARGINS)}"
        f"<|/det|>{_html(block) if block.rows else block.text}"
        for block in blocks
    )


def markdown(blocks: list[Block], size: Size) -> str:
    return "\n\n".join(map(_markdown, blocks))


WRITERS: dict[str, Callable[[list[Block], Size], str]] = {
    "doctags": doctags,
    "grounding": grounding,
    "det": det,
    "markdown": markdown,
}


def _element(block: Block, size: Size) -> str:
    text = block.text
    if block.kind == "table":
        text = "".join(
            "".join(f"<{'fcel' if at else 'ched'}>{cell}" if cell else "<ecel>" for cell in row)
            + "<nl>"
            for at, row in enumerate(block.rows)
        )
    elif block.kind == "item":
        text = _with_bullet(text, "· ")
    places = "".join(f"<loc_{place}>" for place in _corners(block, size, 500, _DOCTAGS_MARGINS))
    tag = _TAGS[block.kind]
    return f"<{tag}>{places}{text.translate(_PLAIN)}</{tag}>\n"


def _markdown(block: Block) -> str:
    if block.kind == "table":
        return _html(block)
    return f"## {block.text}" if block.kind == "heading" else _with_bullet(block.text, "- ")


def _html(table: Block) -> str:
    rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in table.rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _with_bullet(text: str, bullet: str) -> str:
    return bullet + text[found.end() :] if (found := BULLET.match(text)) else text


def _corners(block: Block, size: Size, scale: int, margins: Margins) -> list[int]:
    return [
        min(max(round((corner + sign * margin * block.size) * scale / side), 0), scale)
        for corner, sign, margin, side in zip(
            block.box, (-1, -1, 1, 1), margins, size * 2, strict=True
        )
    ]
