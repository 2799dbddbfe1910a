"""Blocks from the layer's words alone: a table where they stand in a grid, or else paragraphs."""

from itertools import groupby, pairwise
from statistics import median

from galley.server.documents.layer.contents import Word, spelled
from galley.server.documents.layer.rules import Rules
from galley.server.ocr.checks import grids
from galley.server.ocr.checks.edits import inline
from galley.server.ocr.checks.places import around, same_row
from galley.server.ocr.parsers import tables
from galley.server.ocr.parsers.blocks import Block, Kind
from galley.server.ocr.parsers.escaping import literal

# In ems.
_PARAGRAPH_GAP = 0.7
_MAX_WORDS_IN_CELL = 4


def blocks(words: list[Word], rules: Rules | None, kind: Kind = "text") -> tuple[list[Block], bool]:
    """With `kind` a table, the words are known to be one. The flag is for a ragged table."""
    turned = [word for word in words if not word.upright]
    made = [_paragraph(turned, "text" if kind == "table" else kind)] if turned else []
    rows = _rows([word for word in words if word.upright])
    if not rows:
        return made, False
    grid = grids.columns(rows, rules)
    full_rows = sum(sum(map(bool, row)) > 1 for row in grid)
    is_short = median(_length(cell) for row in grid for cell in row if cell) <= _MAX_WORDS_IN_CELL
    if kind == "table" or (kind == "text" and is_short and 2 * full_rows > len(rows) > 2):
        grid = grids.unwrapped(grid, rules)
        cells = [
            [tables.Cell(spelled(cell), header=not at) for cell in row]
            for at, row in enumerate(grid)
        ]
        box = around([word.box for row in rows for word in row])
        is_ragged = grids.is_ragged(grid) or len(turned) > _MAX_WORDS_IN_CELL
        return [*made, tables.block(cells, box, "markdown", inline)], is_ragged
    for column in zip(*grid, strict=True) if not is_short else [rows]:
        made += _paragraphs([line for line in column if line], kind)
    return made, False


def _length(words: list[Word]) -> float:
    return sum(1 if word.spaced else 0.3 for word in words)


def _rows(words: list[Word]) -> list[list[Word]]:
    """Each keeps its lines' own order, which may be from right to left."""
    lines = [list(line) for _, line in groupby(words, lambda word: word.line)]
    rows: list[list[list[Word]]] = []
    for line in sorted(lines, key=lambda line: line[0].box.bottom):
        if not rows or not same_row(rows[-1][0][0].box, line[0].box):
            rows.append([])
        rows[-1].append(line)
    by_left = (sorted(row, key=lambda line: line[0].box.left) for row in rows)
    return [[word for line in row for word in line] for row in by_left]


def _paragraphs(lines: list[list[Word]], kind: Kind) -> list[Block]:
    groups: list[list[Word]] = []
    gaps = [below[0].box.top - above[0].box.bottom for above, below in pairwise(lines)]
    usual = min(gaps, default=0)
    for at, line in enumerate(lines):
        first, above = line[0], lines[at - 1][0]
        resized = abs(first.size - above.size) > 0.15 * first.size
        is_indented = first.size < first.box.left - above.box.left < 4 * first.size
        if (
            not at
            or resized
            or is_indented
            or gaps[at - 1] > min(usual, first.size) + _PARAGRAPH_GAP * first.size
        ):
            groups.append([])
        groups[-1] += line
    return [_paragraph(group, kind) for group in groups]


def _paragraph(words: list[Word], kind: Kind) -> Block:
    return Block(kind, around([word.box for word in words]), literal(spelled(words)))
