"""Numbers that the model read rightly, but put in the wrong row or column of a table."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.ocr.checks.matching import Match, has_digit
from galley.server.ocr.checks.places import same_column, same_row
from galley.server.ocr.parsers import tables

_CELL = re.compile(r"<t[dh][ >]")
_MIN_IN_COLUMN = 3


def misplaced(match: Match) -> Iterator[Finding]:
    for at, block in enumerate(match.text.blocks):
        if block.html and (boxes := _strays(match, at)):
            message = "A number of this table stands in another row or column on the page."
            yield Finding("doubt", "table", message, Box.around(boxes))


def _strays(match: Match, block: int) -> list[Box]:
    html = match.text.blocks[block].html
    starts, places = [cell.start() for cell in _CELL.finditer(html)], _places(html)
    counts = Counter(match.keys[word] for word in match.members[block])
    rows: dict[int, list[Box]] = defaultdict(list)
    columns: dict[int, list[Box]] = defaultdict(list)
    numbers = []
    for word in match.members[block]:
        cell = bisect_right(starts, match.text.start_of(match.found[word].start)) - 1
        if not (place := places.get(cell)) or not match.words[word].upright:
            continue
        box = match.words[word].box
        rows[place[0]].append(box)
        if has_digit(match.keys[word]) and not match.words[word].text[0].isalpha():
            columns[place[1]].append(box)
            # Of two that are equal, nothing tells which is which.
            numbers += [(box, *place)] if counts[match.keys[word]] == 1 else []
    usual = {
        column: Box(int(median(b.left for b in boxes)), 0, int(median(b.right for b in boxes)), 0)
        for column, boxes in columns.items()
        if len(boxes) >= _MIN_IN_COLUMN
    }
    strays = []
    for box, row, column in numbers:
        beside = [other for other in rows[row] if not same_column(box, other)]
        is_off_row = beside and not any(same_row(box, other) for other in beside)
        near = [*rows.get(row - 1, ()), *rows.get(row + 1, ())] if is_off_row else []
        is_off_column = column in usual and not same_column(box, usual[column])
        if any(same_row(box, other) and not same_column(box, other) for other in near) or (
            is_off_column and any(same_column(box, other) for other in usual.values())
        ):
            strays.append(box)
    return strays


def _places(html: str) -> dict[int, tuple[int, int]]:
    """The row and the column of each cell that spans nothing, by its number."""
    places, covered, number = {}, set[tuple[int, int]](), 0
    for y, row in enumerate(tables.from_html(html)):
        x = 0
        for cell in row:
            while (y, x) in covered:
                x += 1
            if cell.rows * cell.columns == 1:
                places[number] = (y, x)
            covered |= {(y + a, x + b) for a in range(1, cell.rows) for b in range(cell.columns)}
            x, number = x + cell.columns, number + 1
    return places
