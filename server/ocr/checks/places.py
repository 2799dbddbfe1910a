"""Boxes on a page: what lies in what, which belong together, and where a block goes."""

from collections.abc import Sequence

import numpy as np

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers.blocks import Block

_CELL = 8


def inside(box: Box, outer: Box, margin: float = 0) -> bool:
    """By its middle."""
    return (
        outer.left - margin <= (box.left + box.right) / 2 <= outer.right + margin
        and outer.top - margin <= (box.top + box.bottom) / 2 <= outer.bottom + margin
    )


def same_row(one: Box, other: Box) -> bool:
    shared = min(one.bottom, other.bottom) - max(one.top, other.top)
    return 2 * shared > min(one.height, other.height)


def same_column(one: Box, other: Box) -> bool:
    return one.left < other.right and other.left < one.right


def around(boxes: Sequence[Box]) -> Box:
    box = Box.around(boxes)
    assert box
    return box


def padded(box: Box, margin: int, size: Size) -> Box:
    left, top = max(box.left - margin, 0), max(box.top - margin, 0)
    return Box(left, top, min(box.right + margin, size[0]), min(box.bottom + margin, size[1]))


def areas(boxes: list[Box], taken: list[Box], size: Size) -> list[list[int]]:
    """Groups `boxes` into rectangles that have no large gap, and none of `taken` in them."""
    counts = np.zeros((size[1] // _CELL + 2, size[0] // _CELL + 2), np.int32)
    for box in taken if len(boxes) > 1 else ():
        counts[
            (box.top + box.bottom) // 2 // _CELL + 1, (box.left + box.right) // 2 // _CELL + 1
        ] = 1
    sums = counts.cumsum(0).cumsum(1)

    def is_clear(box: Box) -> bool:
        left, top = (-(-side // _CELL) for side in box[:2])
        right, bottom = max(box.right // _CELL, left), max(box.bottom // _CELL, top)
        return bool(sums[bottom, right] + sums[top, left] == sums[top, right] + sums[bottom, left])

    groups: list[list[int]] = []
    growing: dict[int, Box] = {}
    for at in sorted(range(len(boxes)), key=lambda at: (boxes[at].top, boxes[at].left)):
        box = boxes[at]
        reach = 3 * min(box.height, box.width + 16)
        growing = {group: area for group, area in growing.items() if box.top - area.bottom < reach}
        fits = (group for group, area in growing.items() if is_clear(around([area, box])))
        if (group := next(fits, len(groups))) == len(groups):
            groups.append([])
        groups[group].append(at)
        growing[group] = around([growing.get(group, box), box])
    return groups


def put(blocks: list[Block], boxes: list[Box | None], block: Block) -> None:
    """Inserts `block` where it is read. `boxes` say where `blocks` are, and are kept in step."""
    box = block.box
    assert box
    above = [
        (other.top, at)
        for at, other in enumerate(boxes)
        if other and other.top <= box.top and same_column(other, box)
    ]
    at = max(above)[1] + 1 if above else 0
    # Past what stands higher, and past the column to its left.
    while at < len(blocks) and (
        not (other := boxes[at])
        or (other.right <= box.left and (other.top < box.bottom or 3 * other.width > box.width))
        or (other.bottom <= box.top and other.left < box.right)
    ):
        at += 1
    at = {"header": 0, "footer": len(blocks)}.get(block.kind, at)
    blocks.insert(at, block)
    boxes.insert(at, box)
