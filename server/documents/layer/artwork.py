"""What a page shows besides its text: lines through words, and pictures."""

import numpy as np

from galley.server.documents.geometry import Box
from galley.server.documents.layer.canvas import Grey, differs
from galley.server.documents.layer.contents import Word

_CELL = 16
# Two rules that cross make a corner or two. Writing makes many.
_MIN_CORNERS = 5
_HEIGHTS = np.linspace(0.3, 0.68, 16)


def struck(bare: Grey, words: list[Word]) -> set[Box]:
    """A line is a strike if it crosses the middle of a word, and ends where the words end."""
    if not words:
        return set()
    last = np.array(bare.shape[::-1] * 2) - 1
    left, top, right, bottom = np.minimum(np.array([word.box for word in words]), last).T
    rows = (top[:, None] + (bottom - top)[:, None] * _HEIGHTS).astype(int)
    crossed = np.ones(rows.shape, bool)
    for share in (0.15, 0.5, 0.85):
        x = (left + (right - left) * share).astype(int)[:, None]
        above, below = (
            bare[(top + (bottom - top) * y).astype(int)[:, None], x] for y in (0.12, 0.76)
        )
        crossed &= differs(bare[rows, x], above) & ~differs(above, below)
    lines: dict[int, list[Box]] = {}
    for word in words:
        lines.setdefault(word.line, []).append(word.box)
    found = set()
    for at in np.flatnonzero(crossed.any(axis=1)).tolist():
        word, line = words[at], Box.around(lines[words[at].line])
        assert line
        row = bare[rows[at, crossed[at].argmax()]]
        ink = row[(left[at] + right[at]) // 2]
        inside = row[left[at] + 2 : right[at] - 2]
        reach = round(1.5 * word.size)
        # A rule or a chart's grid goes on past the text, on one side at least.
        beyond = (row[max(line.left - reach, 0) : right[at]], row[left[at] : line.right + reach])
        runs_on = any(not differs(part, ink).any() for part in beyond)
        if word.upright and len(inside) and not differs(inside, ink).any() and not runs_on:
            found.add(word.box)
    return found


def details(bare: Grey) -> list[tuple[int, int]]:
    """The middle of each small square that has more in it than straight rules."""
    half = np.ascontiguousarray(bare[::2, ::2])
    corners = differs(half[1:, 1:], half[1:, :-1]) & differs(half[1:, 1:], half[:-1, 1:])
    ys, xs = np.divmod(np.flatnonzero(corners), max(corners.shape[1], 1))
    across = bare.shape[1] // _CELL + 1
    counts = np.bincount(ys * 2 // _CELL * across + xs * 2 // _CELL)
    rows, columns = np.divmod(np.flatnonzero(counts >= _MIN_CORNERS), across)
    middles = ((cells * _CELL + _CELL // 2).tolist() for cells in (columns, rows))
    return list(zip(*middles, strict=True))
