"""Reads HTML and pipe tables into cells, and writes both forms from those cells alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from galley.server.documents.geometry import Box
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.parsers.escaping import decoded, in_html, literal

_TAG = re.compile(
    r"<(/?)(table|thead|tbody|tfoot|colgroup|col|caption|tr|td|th)(\s[^<>]*)?/?>", re.IGNORECASE
)
_PIPE = re.compile(r"(?<!\\)\|")
# A few spans can describe a grid of any size.
_MAX_SPANNED_CELLS = 50_000


@dataclass
class Cell:
    text: str = ""
    rows: int = 1
    columns: int = 1
    header: bool = False


Rows = list[list[Cell]]


def from_html(html: str) -> Rows:
    """Closing tags are optional, and text outside a cell gets a cell of its own.

    html.parser would read the `<y` of `x<y` as a tag and drop it, and can take quadratic time.
    """
    rows: Rows = [[]]
    parts = _TAG.split(html)
    for start in range(1, len(parts), 4):
        closing, name, attributes, text = parts[start : start + 4]
        name = name.lower()
        if name in ("td", "th") and not closing:
            down, across = (_span(attributes or "", key) for key in ("rowspan", "colspan"))
            rows[-1].append(Cell(decoded(text), down, across, name == "th"))
            continue
        if name == "tr" and (rows[-1] or closing):  # A row wholly covered by spans counts too.
            rows.append([])
        if text.strip():
            rows[-1].append(Cell(decoded(text)))
    while rows and not rows[-1]:
        rows.pop()
    return rows


def from_pipes(lines: list[str]) -> Rows:
    """`lines` are the header, the delimiter row and the body."""
    rows = []
    for number, line in enumerate([lines[0], *lines[2:]]):
        texts = _PIPE.split(line.strip().removeprefix("|"))
        if len(texts) > 1 and not texts[-1]:
            texts.pop()
        rows.append([Cell(text.replace("\\|", "|"), header=number == 0) for text in texts])
    return rows


def block(
    rows: Rows,
    box: Box | None,
    inline: Literal["html", "markdown"],
    write: Callable[[str], str],
    write_html: Callable[[str], str] = in_html,
) -> Block:
    """`write` turns a cell's text into Markdown, and `write_html` into HTML."""
    if sum(cell.rows * cell.columns - 1 for row in rows for cell in row) > _MAX_SPANNED_CELLS:
        rows = [[Cell(cell.text, header=cell.header) for cell in row] for row in rows]
    html, markdown = _html(rows, write_html), _markdown(rows, write)
    return Block("table", box, html if inline == "html" else markdown, html, markdown)


def plain(text: str) -> str:
    """For `block`, where the cells hold plain text."""
    return literal(text, "inline")


def _span(attributes: str, key: str) -> int:
    found = re.search(key + r"""\s*=\s*["']?([0-9]{1,4})""", attributes, re.IGNORECASE)
    return max(int(found[1]), 1) if found else 1


def _text(cell: Cell) -> str:
    return " ".join(cell.text.split())


def _html(rows: Rows, write: Callable[[str], str]) -> str:
    def to_html(cell: Cell) -> str:
        tag = "th" if cell.header else "td"
        spans = {"rowspan": cell.rows, "colspan": cell.columns}
        attributes = "".join(f' {key}="{span}"' for key, span in spans.items() if span > 1)
        return f"<{tag}{attributes}>{write(_text(cell))}</{tag}>"

    body = "".join(f"<tr>{''.join(map(to_html, row))}</tr>" for row in rows)
    return f"<table>{body}</table>"


def _markdown(rows: Rows, write: Callable[[str], str]) -> str:
    """Markdown has no spans: the text goes in the first cell, and the others stay empty."""
    covered: set[tuple[int, int]] = set()
    grid = []
    for number, row in enumerate(rows):
        texts: list[str] = []
        for cell in row:
            while (number, len(texts)) in covered:
                texts.append("")
            covered.update(
                (number + down, len(texts) + across)
                for down in range(1, cell.rows)
                for across in range(cell.columns)
            )
            texts += [write(_text(cell)).replace("|", "\\|"), *[""] * (cell.columns - 1)]
        grid.append(texts or [""])
    # Viewers pad a short row, but cut one that is longer than the header.
    width = max(map(len, grid))
    grid[0] += [""] * (width - len(grid[0]))
    grid.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(texts)} |" for texts in grid)
