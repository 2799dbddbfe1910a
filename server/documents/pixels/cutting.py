"""Cuts a page that holds more than a model can see at once, between its lines and columns."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.pixels.ink import Mask

# Lengths in letter heights. A4 in 10 points is 84 long, and A3 in 8 points 149. Models scale a
# page to 1,000 or 2,000 pixels, so past _LONGEST its letters have too few.
_LONGEST = 200
_PART = 110
# Models are not trained on narrow strips, such as a receipt.
_NARROWEST = 3
_LEAST_PART = 60
_SLACK = 1.2


class Cuts(NamedTuple):
    parts: list[Box]  # In reading order.
    through_ink: list[Box]

    def findings(self) -> list[Finding]:
        found = [Finding("checked", "parts", f"The page was cut into {len(self.parts)} parts.")]
        message = "The page was too large to read whole, and had to be cut through its print."
        return found + [Finding("doubt", "parts", message, box) for box in self.through_ink]


def is_too_long(size: Size, em: float) -> bool:
    width, height = size
    return em > 0 and (
        max(size) > _LONGEST * em or height > max(_NARROWEST * width, _LEAST_PART * em) * _SLACK
    )


def cut(grey: Image.Image, em: float, contrast: float) -> Cuts:
    """`contrast` is the least that print has."""
    scale = max(int(em / 8), 1)
    pixels = np.asarray(grey.reduce(scale))
    # A row crosses the upright strokes of letters, and a column the level ones.
    strokes = [np.zeros(pixels.shape, bool) for _ in range(2)]
    strokes[0][2:] = np.abs(np.subtract(pixels[2:], pixels[:-2], dtype=np.int16)) > contrast
    strokes[1][:, 2:] = (
        np.abs(np.subtract(pixels[:, 2:], pixels[:, :-2], dtype=np.int16)) > contrast
    )
    tallest = min(_PART * em, max(_NARROWEST * grey.width, _LEAST_PART * em))
    cuts, waiting = Cuts([], []), [Box(0, 0, *grey.size)]
    while waiting:
        box = waiting.pop()
        area = tuple(slice(box[at] // scale, box[at + 2] // scale) for at in (1, 0))
        x, y, gutter, gap = 0, 0, False, False
        if box.width > _PART * em * _SLACK:
            x, gutter = _gap(strokes[0][area].T, _PART * em / scale, em / scale)
        if box.height > tallest * _SLACK:
            y, gap = _gap(strokes[1][area], tallest / scale, em / scale)
        # Columns come first, as they are read. Lines are cut across only if nothing else helps.
        if gutter or (not y and box.width > _LONGEST * em):
            x = box.left + x * scale
            waiting += [box._replace(left=x), box._replace(right=x)]
            line, clean = box._replace(left=x - int(em), right=x + int(em)), gutter
        elif y:
            y = box.top + y * scale
            waiting += [box._replace(top=y), box._replace(bottom=y)]
            line, clean = box._replace(top=y - int(em), bottom=y + int(em)), gap
        else:
            cuts.parts.append(box)
            continue
        cuts.through_ink.extend([] if clean else [line])
    return cuts


def _gap(strokes: Mask, longest: float, em: float) -> tuple[int, bool]:
    """The emptiest row near where an even cut would fall, and whether it is clear of print."""
    counts = strokes.sum(1)
    parts = max(math.ceil(len(counts) / longest - 0.2), 2)
    even, reach = len(counts) * (parts // 2) // parts, int(len(counts) / parts * 0.25)
    near, wide = (np.convolve(counts, np.hanning(int(em * k) + 3), "same") for k in (0.2, 3))
    # The wide window prefers the gap between paragraphs to that between lines.
    cost = near / near.sum().clip(1) + 0.3 * wide / wide.sum().clip(1)
    cost = cost[even - reach : even + reach]
    # Of equally empty rows, the one nearest to the even cut; then the middle of its gap.
    best = np.flatnonzero(cost <= cost.min())
    row = int(best[np.argmin(np.abs(best - reach))])
    taken = np.concatenate([[-1], np.flatnonzero(cost > cost.min()), [len(cost)]])
    row = even - reach + int(taken[taken < row].max() + taken[taken > row].min()) // 2
    return row, bool(counts[row] <= 0.15 * np.median(counts[counts >= counts.mean()]))
