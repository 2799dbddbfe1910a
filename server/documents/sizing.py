"""The size of picture that an OCR model was trained on."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from galley.server.documents.geometry import Size

if TYPE_CHECKING:
    from galley.recipes import Ocr

# More would only blur a small crop, and cost tokens.
MAX_ENLARGEMENT = 3


@dataclass(frozen=True, slots=True)
class Sizing:
    longest_side: int | None = None
    min_side: int | None = None
    max_pixels: int | None = None

    @classmethod
    def given(cls, ocr: "Ocr") -> "Sizing":
        return cls(ocr.longest_side, ocr.min_side, ocr.max_pixels)

    def of(self, size: Size) -> Size:
        """The size at which a picture goes to the model."""
        width, height = size
        scale = self.longest_side / max(size) if self.longest_side else 1.0
        scale = min(max(scale, (self.min_side or 0) / min(size)), MAX_ENLARGEMENT)
        width, height = round(width * scale), round(height * scale)
        if self.max_pixels and width * height > self.max_pixels:
            scale = math.sqrt(self.max_pixels / (width * height))
            width, height = int(width * scale), int(height * scale)
        return max(width, 1), max(height, 1)
