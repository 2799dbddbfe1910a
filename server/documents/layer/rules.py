"""Where a page has straight lines, such as those of a table."""

import numpy as np

from galley.server.documents.geometry import Box
from galley.server.documents.layer.canvas import Grey, differs

_STEP = 8
_MIN_SHARE = 0.6


class Rules:
    """Keeps the edges along every eighth column and row of the page without its text."""

    def __init__(self, bare: Grey) -> None:
        columns, rows = np.ascontiguousarray(bare[:, ::_STEP]), np.ascontiguousarray(bare[::_STEP])
        self._across = np.packbits(differs(columns[1:], columns[:-1]), axis=1)
        self._down = np.packbits(differs(rows[:, 1:], rows[:, :-1]).T, axis=1)

    def across(self, box: Box) -> list[int]:
        """The y of each edge that runs through most of `box`."""
        return _long(self._across, box.top, box.bottom, box.left, box.right)

    def down(self, box: Box) -> list[int]:
        return _long(self._down, box.left, box.right, box.top, box.bottom)


def _long(packed: Grey, first: int, last: int, start: int, end: int) -> list[int]:
    edges = np.unpackbits(packed[first:last], axis=1)[:, start // _STEP : end // _STEP + 1]
    found: list[int] = (np.flatnonzero(edges.mean(axis=1) > _MIN_SHARE) + first).tolist()
    return found
