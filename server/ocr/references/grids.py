"""Finds tables among a page's blocks: rows of blocks that stand side by side."""

from bisect import bisect
from itertools import pairwise

from galley.server.ocr.references.layout import Block, around

Row = list[Block]
_MAX_COLUMNS = 40
_MAX_LONE_ROWS = 2  # Such as the title of a group of rows.


def with_tables(blocks: list[Block]) -> list[Block]:
    rows: list[Row] = []
    for block in blocks:
        if rows and len(rows[-1]) < _MAX_COLUMNS and _is_beside(rows[-1], block):
            rows[-1].append(block)
        else:
            rows.append([block])
    found, start = [], 0
    while start < len(rows):
        own = rows[start : _end(rows, start)]
        full = [len(row) for row in own if len(row) > 1]
        if len(full) > 1 and sum(full) > 5:
            found.append(_table(own))
        else:
            found += [block for row in own for block in row]
        start += len(own)
    return found


def _is_beside(row: Row, block: Block) -> bool:
    box = around([cell.box for cell in row])
    return block.box.left >= box.right and block.box.top < box.bottom and box.top < block.box.bottom


def _end(rows: list[Row], start: int) -> int:
    """Past the last row of a table that starts at `start`."""
    end = start + 1
    for at in range(end, len(rows) if len(rows[start]) > 1 else end):
        first, bottom = rows[at][0], max(cell.box.bottom for cell in rows[at - 1])
        is_prose = len(rows[at]) == 1 and len(first.words) > 12
        if is_prose or at - end > _MAX_LONE_ROWS or abs(first.box.top - bottom) > 4 * first.size:
            break
        if len(rows[at]) > 1:
            end = at + 1
    return end


def _table(rows: list[Row]) -> Block:
    widest = max(reversed(rows), key=len)
    borders = [(left.box.right + right.box.left) / 2 for left, right in pairwise(widest)]
    grid = []
    for row in rows:
        texts = [""] * len(widest)
        column = -1
        for at, cell in enumerate(row):
            middle = (cell.box.left + cell.box.right) / 2 if len(row) > 1 else cell.box.left
            column = min(max(bisect(borders, middle), column + 1), len(widest) - len(row) + at)
            texts[column] = cell.text
        grid.append(texts)
    cells = [cell for row in rows for cell in row]
    words = [word for cell in cells for word in cell.words]
    box = around([cell.box for cell in cells])
    return Block(words, box, cells[-1].size, len(rows), "table", grid)
