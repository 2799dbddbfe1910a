"""Sizes and boxes on a page, in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

Size = tuple[int, int]


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def scaled(cls, corners: Sequence[int], scale: int, size: Size) -> "Box | None":
        """From a model's coordinates, which run from 0 to `scale`. None if inverted or empty."""
        return cls(*corners).resized((scale, scale), size)

    @classmethod
    def around(cls, boxes: Sequence["Box"]) -> "Box | None":
        if not boxes:
            return None
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def moved(self, right: int, down: int) -> "Box":
        return Box(self.left + right, self.top + down, self.right + right, self.bottom + down)

    def resized(self, old: Size, new: Size) -> "Box | None":
        """The same area of a page that changed its size. None if nothing is left of it."""
        left, top, right, bottom = (
            min(max(value, 0), before) * after // before
            for value, before, after in zip(self, old * 2, new * 2, strict=True)
        )
        return Box(left, top, right, bottom) if left < right and top < bottom else None

    def turned_back(self, quarter_turns: int, size: Size) -> "Box":
        """Where this box was before its page, now of `size`, was turned clockwise."""
        box, (width, height) = self, size
        for _ in range(quarter_turns):
            box = Box(box.top, width - box.right, box.bottom, width - box.left)
            width, height = height, width
        return box
