"""Each request's record of drafts, as a row of arrays: a step may have a thousand requests."""

from collections.abc import Collection
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from galley.kernels.lookup_draft import REFERENCE

Rows = NDArray[np.intp]
# The weight that a request's record keeps from one step to the next.
MEMORY = 0.9


class Tracks:
    """Row 0 stands for any request that has ended."""

    def __init__(self, longest: int) -> None:
        self.rows: dict[str, int] = {}
        self._free: list[int] = []
        self._depths = np.arange(longest)
        columns = [
            ("hits", float),
            ("guesses", float),
            # The latest draft: its first token, and where each of its tokens came from.
            ("first", int),
            ("origins", np.uint8, (longest,)),
            # For the usage. `kept` counts the steps by the reference's tokens that they accepted.
            ("written", int),
            ("tried", int),
            ("kept", int, (longest + 1,)),
        ]
        self.table = np.zeros(1, np.dtype(columns, align=True))

    def add(self, name: str, *, has_reference: bool) -> None:
        if not self._free:
            self._free += range(len(self.table), 2 * len(self.table))
            self.table = np.concatenate([self.table, self.table])
        row = self.rows[name] = self._free.pop()
        self.table[row] = (1.5 if has_reference else 1.0, 2.0, -1, 0, 0, 0, 0)

    def remove(self, name: str) -> None:
        if row := self.rows.pop(name, 0):
            self._free.append(row)

    def find(self, names: Collection[str]) -> Rows:
        return np.fromiter(map(self.rows.get, names, repeat(0)), np.intp, len(names))

    def hit_rates(self, names: Collection[str]) -> NDArray[np.float64]:
        rows = self.find(names)
        rows = rows[rows > 0]
        return np.asarray(self.table["hits"][rows] / self.table["guesses"][rows])

    def judge(self, rows: Rows, hits: Rows, guesses: Rows | int) -> None:
        for column, new in ((self.table["hits"], hits), (self.table["guesses"], guesses)):
            column[rows] = column[rows] * MEMORY + new

    def verified(self, rows: Rows, lengths: Rows, hits: Rows, *, for_usage: bool) -> list[Rows]:
        """Record drafts of which `hits` tokens passed. Returns the tried and kept, by origin."""
        self.judge(rows, hits, np.minimum(hits + 1, lengths))
        origins = self.table["origins"][rows]
        tried, kept = self._depths < lengths[:, None], self._depths < hits[:, None]
        if for_usage:
            theirs = origins == REFERENCE
            self.table["tried"][rows] += (tried & theirs).sum(1)
            self.table["kept"][rows, (kept & theirs).sum(1)] += 1
        return [np.bincount(origins[part], minlength=3) for part in (tried, kept)]
