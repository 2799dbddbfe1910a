"""A table's cells, from where its words and its rules are."""

from bisect import bisect_right
from itertools import groupby
from statistics import median

import numpy as np

from galley.server.documents.layer import Word
from galley.server.documents.layer.rules import Rules
from galley.server.ocr.checks.places import around

Cell = list[Word]
Grid = list[list[Cell]]

# In ems. A space is about a quarter.
_MIN_GUTTER = 0.45


def columns(rows: list[list[Word]], rules: Rules | None) -> Grid:
    words = [word for row in rows for word in row]
    gutter = round(_MIN_GUTTER * median(word.size for word in words))
    ruled = rules.down(around([word.box for word in words])) if rules and len(rows) > 1 else []
    cuts = sorted({*_gutters(rows, gutter), *ruled})
    grid: Grid = [[[] for _ in range(len(cuts) + 1)] for _ in rows]
    for cells, row in zip(grid, rows, strict=True):
        at = 0
        for before, word in zip([None, *row], row, strict=False):
            # Words that are only a space apart stay together, as in a heading over two columns.
            left = before.box.right if before else -gutter
            is_ruled = bisect_right(ruled, left - 2) != bisect_right(ruled, word.box.left + 1)
            if (
                word.box.left - left >= max(gutter, _MIN_GUTTER * word.size)
                or is_ruled
                or not before
            ):
                at = bisect_right(
                    cuts, min(word.box.left + word.size, (word.box.left + word.box.right) / 2)
                )
            cells[at].append(word)
    merged: list[list[Cell]] = []
    is_ruled = False
    for cut, column in zip([-1, *cuts], zip(*grid, strict=True), strict=True):
        is_ruled |= cut in ruled
        if not any(column):
            continue
        # A heading at the left and its numbers at the right are one column.
        pairs = list(zip(merged[-1], column, strict=True)) if merged else []
        is_heading = min(sum(map(bool, each)) for each in (column, *merged[-1:])) <= 2
        if pairs and is_heading and not is_ruled and not any(map(all, pairs)):
            merged[-1] = [one + other for one, other in pairs]
        else:
            merged.append(list(column))
        is_ruled = False
    return [list(row) for row in zip(*merged, strict=True)]


def _gutters(rows: list[list[Word]], width: int) -> list[int]:
    """Where columns start: after a strip that few rows cross."""
    crossing = np.zeros(max(word.box.right for row in rows for word in row) + width + 2, int)
    for row in rows:
        covered = np.zeros(len(crossing), bool)
        for word in row:
            covered[word.box.left : word.box.right + width] = True
        crossing += covered
    cuts: list[int] = np.flatnonzero((crossing[:-1] == 0) & (crossing[1:] > 0)).tolist()
    is_open = np.diff(crossing <= len(rows) // 8, prepend=False, append=False)
    for start, end in np.flatnonzero(is_open).reshape(-1, 2).tolist():
        if start and end < len(crossing) and crossing[start:end].all():
            cuts.append(start + int(crossing[start:end].argmin()))
    return cuts


def unwrapped(grid: Grid, rules: Rules | None) -> Grid:
    """Joins the lines between two rules, if they are one row whose cells wrap."""
    boxes = [around([word.box for cell in row for word in cell]) for row in grid]
    edges = rules.across(around(boxes)) if rules else []
    bands = [bisect_right(edges, (box.top + box.bottom) / 2) for box in boxes]
    if len(set(bands)) < 3:
        return grid
    rows: Grid = []
    for _, band in groupby(zip(bands, grid, strict=True), lambda pair: pair[0]):
        lines = [row for _, row in band]
        stacks = list(zip(*lines, strict=True))
        heights = [height for stack in stacks if (height := sum(map(bool, stack)))]
        if 2 * heights.count(1) >= len(heights) or (len(lines) <= 4 and min(heights) == 1):
            lines = [[[word for cell in stack for word in cell] for stack in stacks]]
        rows += lines
    return rows


def is_ragged(grid: Grid) -> bool:
    """Many rows that begin with nothing and hold little are likely the rest of wrapped cells."""
    stubs = [row for row in grid if not row[0] and 2 * sum(map(bool, row)) <= len(row)]
    return len(grid[0]) == 1 or len(stubs) > 0.1 * len(grid)
