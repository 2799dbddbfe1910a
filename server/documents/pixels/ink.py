"""Where a page has marks, on a grid of cells about half a letter wide."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from galley.server.documents.geometry import Box, Size

Grid = NDArray[np.uint8]
Mask = NDArray[np.bool_]

# Pages are measured at about this size, which averages a scanner's grain away.
_PIXELS = 600_000
_LEAST_WIDTH = 500
_CELL = 4
_FAINTEST = 3


@dataclass(frozen=True)
class Ink:
    # The contrast in each cell, above the paper's grain. It counts only if there are edges both
    # across and down, so rules, streaks and the paper's own edge have none.
    contrast: Grid
    # The same after a blur that a letter outlasts and a speck of dust does not.
    weight: Grid
    cell: int  # In pixels.
    size: Size

    @property
    def least(self) -> float:
        """The least contrast of this page's print. Its show-through has less."""
        # Specks, however dark, have few neighbours.
        seen = self.contrast[neighbours(self.contrast > _FAINTEST) >= 8]
        return max(0.35 * float(np.percentile(seen, 90)) if seen.size else 0, _FAINTEST)

    def marks(self) -> Mask:
        return self.contrast > self.least

    def strokes(self) -> Mask:
        """Cells with any writing, however faint. A speck has no neighbours."""
        return neighbours(self.contrast > _FAINTEST) >= 4

    def cells(self, box: Box, margin: int = 0) -> tuple[slice, slice]:
        """The rows and columns that `box` touches, and `margin` more on each side."""
        left, top = (max(side // self.cell - margin, 0) for side in box[:2])
        right, bottom = (math.ceil(side / self.cell) + margin for side in box[2:])
        return slice(top, bottom), slice(left, right)

    def within(self, boxes: Iterable[Box], margin: int = 0) -> Mask:
        mask = np.zeros(self.contrast.shape, bool)
        for box in boxes:
            mask[self.cells(box, margin)] = True
        return mask

    def islands(self, mask: Mask, reach: int) -> list[NDArray[np.int64]]:
        """Groups of cells about `reach` cells apart, each as the x and y of its cells in pixels."""
        groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for row, column in np.argwhere(mask).tolist():
            groups.setdefault((row // reach, column // reach), []).append((row, column))
        found = []
        while groups:
            key, cells = groups.popitem()
            edge = [key]
            while edge:
                row, column = edge.pop()
                for near in ((row + i // 3 - 1, column + i % 3 - 1) for i in range(9)):
                    if near in groups:
                        cells += groups.pop(near)
                        edge.append(near)
            found.append(np.array(cells)[:, ::-1] * self.cell)
        return found


def measure(grey: Image.Image) -> Ink:
    by_area = math.sqrt(grey.width * grey.height / _PIXELS)
    scale = max(round(min(by_area, min(grey.size) / _LEAST_WIDTH)), 1)
    small = grey.reduce(scale)
    contrast = _edges(np.asarray(small), 2, _CELL)
    weight = _edges(np.asarray(small.reduce(_CELL)), 2, 1)
    return Ink(contrast, weight, _CELL * scale, grey.size)


def neighbours(mask: Mask) -> Grid:
    """How many of the 3 by 3 cells around each are set."""
    padded = np.pad(mask.astype(np.uint8), 1)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    counts: Grid = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return counts


def _edges(pixels: Grid, step: int, cell: int) -> Grid:
    height, width = (math.ceil(side / cell) * cell for side in pixels.shape)
    extra = [(0, height + step - len(pixels)), (0, width + step - pixels.shape[1])]
    pixels = np.pad(pixels, extra, "edge")
    here, steps = pixels[:height, :width], []
    for there in (pixels[:height, step:], pixels[step:, :width]):
        change = np.maximum(here, there) - np.minimum(here, there)
        rows = np.maximum.reduce([change[at::cell] for at in range(cell)])
        steps.append(np.maximum.reduce([rows[:, at::cell] for at in range(cell)]))
    both = np.minimum(*steps)
    # Even a full page is a fifth paper. The cap is for a picture with no paper at all.
    grain = min(2 * int(np.percentile(both, 20)), 60)
    above: Grid = np.maximum(both, grain) - grain
    return above
