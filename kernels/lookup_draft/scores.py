"""A place's score: the sum of four entries of its source's table, in quarters of a bit.

Its agreement is a mask whose bit `b` is set if the token `b` before the place is the token `b`
before the latest. The entries are for each half of that mask, and for how far the place is from the
source's cursor and from its anchor. The cursor follows the best match. The reference's anchor
follows only long ones, so that markup does not carry it off; that of the request's own tokens is
their end. A score of 0 weighs as much as the vote for "none of these".
"""

import numpy as np
from numpy.typing import NDArray

from galley.kernels.lookup_draft import CONTEXT
from galley.kernels.lookup_draft.weights import WEIGHTS

HALF = CONTEXT // 2
REACH = 1024  # greater distances count as this one
LAGS = 8  # likewise for the tokens since the cursor moved
NEAR, FAR, FROM_ANCHOR = 0, 1 << HALF, 2 << HALF
FROM_CURSOR = FROM_ANCHOR + 2 * REACH
WIDTH = FROM_CURSOR + LAGS * 2 * REACH

LONG_MATCH = (1 << HALF) - 1  # the agreement that moves the anchor
LOST = 32  # after so many tokens without one, every other call looks in another window
BEHIND = 1024  # places of the window that lie before the anchor
RESUME = 8  # so many places from the cursor vote even if they agree with nothing

_DISTANCES = [-1023, -512, -256, -128, -64, -32, -16, -8, 0, 1, 2, 3, 5, 9, 17, 33, 65, 129, 257]


def features() -> dict[str, tuple[int, NDArray[np.intp]]]:
    """For each group of weights: where its part of a table starts, and each entry's weight."""
    bits = np.arange(1 << HALF)[:, None] >> np.arange(HALF) & 1
    distances = np.arange(-REACH, REACH)
    spans = np.searchsorted(_DISTANCES, distances, side="right")
    lags = np.arange(1, LAGS + 1)[:, None]
    ages = np.searchsorted([2, LAGS], lags, side="right")
    return {
        "latest five": (NEAR, np.arange(1 << HALF) % 32),
        "next four": (NEAR, np.arange(1 << HALF) // 32 % 16),
        "run": (NEAR, bits.cumprod(axis=1).sum(axis=1)),
        "near count": (NEAR, bits[:, 5:].sum(axis=1)),
        "far three": (FAR, np.arange(1 << HALF) % 8),
        "far count": (FAR, bits.sum(axis=1)),
        "anchor": (FROM_ANCHOR, spans),
        "cursor": (FROM_CURSOR, (ages * (len(_DISTANCES) + 1) + spans).ravel()),
        "in step": (FROM_CURSOR, np.where(distances == lags, lags, 0).ravel()),
    }


def expand(weights: dict[str, list[list[int]]]) -> NDArray[np.int32]:
    """[2, WIDTH]: the reference's table, then that of the request's own tokens."""
    tables = np.zeros((2, WIDTH), np.int32)
    for name, (start, chosen) in features().items():
        tables[:, start : start + len(chosen)] += np.array(weights[name], np.int32)[:, chosen]
    return tables


TABLES = expand(WEIGHTS)
