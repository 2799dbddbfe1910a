"""Writes a page's blocks as a model of each output format would."""

import html
import json
import re
from collections.abc import Callable
from functools import partial
from itertools import groupby

from galley.server.documents.geometry import Size
from galley.server.ocr.parsers.dots import PATCH
from galley.server.ocr.references.layout import BULLET, Block, Kind

# What a model's box adds to the words' own, in ems: left, top, right and bottom.
Margins = tuple[float, float, float, float]
_DOCTAGS_MARGINS: Margins = (0.07, 0.05, 0.04, 0.08)
_MARGINS: Margins = (0.21, 0.23, 0.04, 0)  # DeepSeek-OCR's, and a guess for other models.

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
_CATEGORIES: dict[Kind, str] = {
    "text": "Text",
    "heading": "Section-header",
    "item": "List-item",
    "caption": "Caption",
    "header": "Page-header",
    "footer": "Page-footer",
    "table": "Table",
}
_PLAIN = str.maketrans({"’": "'", "‘": "'", "“": '"', "”": '"', "–": "-", "—": "-"})
_LETTER = re.compile(r"[^\W\d]")
_INNER_HYPHEN = re.compile(r"(?<=[a-zA-Z])-(?=\w)")


def doctags(blocks: list[Block], size: Size) -> str:
    parts = []
    for kind, group in groupby(blocks, lambda block: block.kind):
        elements = "".join(_element(block, size) for block in group)
        parts.append(
            f"<unordered_list>{elements}</unordered_list>\n" if kind == "item" else elements
        )
    return f"<doctag>{''.join(parts)}</doctag><|end_of_text|>"


def grounding(blocks: list[Block], size: Size) -> str:
    """DeepSeek-OCR leaves out headers and footers, and writes a space after a word's hyphen."""
    parts = []
    for block in blocks:
        if block.kind not in ("header", "footer"):
            label, text = _LABELS.get(block.kind, "text"), _markdown(block).translate(_PLAIN)
            if block.kind != "table":
                text = _INNER_HYPHEN.sub("- ", text)
            if block.kind == "caption":
                text = f"<center>{text} </center>"
            box = _corners(block, size, (999, 999))
            parts.append(f"<|ref|>{label}<|/ref|><|det|>[{box}]<|/det|>\n{text}")
    return "  \n\n".join(parts)


def det(blocks: list[Block], size: Size) -> str:
    labels = _LABELS | {"heading": "title", "header": "header", "footer": "footer"}
    return "\n".join(
        f"<|det|>{labels.get(block.kind, 'text')} {_corners(block, size, (999, 999))}"
        f"<|/det|>{_html(block) if block.rows else block.text}"
        for block in blocks
    )


def markdown(blocks: list[Block], size: Size) -> str:
    return "\n\n".join(map(_markdown, blocks))


def dots(blocks: list[Block], size: Size) -> str:
    width, height = (round(side / PATCH) * PATCH for side in size)
    cells = [
        {"bbox": _corners(block, size, (width, height)), "category": _CATEGORIES[block.kind]}
        | {"text": _markdown(block)}
        for block in blocks
    ]
    return json.dumps(cells, ensure_ascii=False)


def chandra(blocks: list[Block], size: Size, scale: int) -> str:
    parts = []
    for block in blocks:
        box = " ".join(map(str, _corners(block, size, (scale, scale))))
        label = _CATEGORIES[block.kind].title().replace("List-Item", "List-Group")
        tag, text = "h2" if block.kind == "heading" else "p", html.escape(block.text, quote=False)
        inner = _html(block) if block.rows else f"<{tag}>{text}</{tag}>"
        parts.append(f'<div data-bbox="{box}" data-label="{label}">{inner}</div>')
    return "\n".join(parts)


WRITERS: dict[str, Callable[[list[Block], Size], str]] = {
    "doctags": doctags,
    "grounding": grounding,
    "det": det,
    "markdown": markdown,
    "olmocr": markdown,
    "lighton": markdown,
    "dots": dots,
    "chandra": partial(chandra, scale=1024),
    "chandra-2": partial(chandra, scale=1000),
}


def _element(block: Block, size: Size) -> str:
    text = block.text
    if block.kind == "table":
        text = "".join(_otsl(row, is_head=not at) for at, row in enumerate(block.rows))
    elif block.kind == "item":
        text = _with_bullet(text, "· ")
    places = "".join(
        f"<loc_{place}>" for place in _corners(block, size, (500, 500), _DOCTAGS_MARGINS)
    )
    tag = _TAGS[block.kind]
    return f"<{tag}>{places}{text.translate(_PLAIN)}</{tag}>\n"


def _otsl(row: list[str], is_head: bool) -> str:
    tags = ["ched" if is_head else "fcel"] * len(row)
    # Words before a row of figures are its heading.
    if len(row) > 2 and _LETTER.search(row[0]) and not _LETTER.search("".join(row[1:])):
        tags[0] = "rhed"
    cells = (f"<{tag}>{cell}" if cell else "<ecel>" for tag, cell in zip(tags, row, strict=True))
    return f"{''.join(cells)}<nl>"


def _markdown(block: Block) -> str:
    if block.kind == "table":
        return _html(block)
    return f"## {block.text}" if block.kind == "heading" else _with_bullet(block.text, "- ")


def _html(table: Block) -> str:
    rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in table.rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _with_bullet(text: str, bullet: str) -> str:
    return bullet + text[found.end() :] if (found := BULLET.match(text)) else text


def _corners(block: Block, size: Size, scales: Size, margins: Margins = _MARGINS) -> list[int]:
    return [
        min(max(round((corner + sign * margin * block.size) * scale / side), 0), scale)
        for corner, sign, margin, side, scale in zip(
            block.box, (-1, -1, 1, 1), margins, size * 2, scales * 2, strict=True
        )
    ]
