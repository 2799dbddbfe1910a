"""A page for a person to look at. This runs in worker processes."""

import io
from pathlib import Path

from galley.server.documents import drawing

_DPI = 130
_MAX_SIZE = (1600, 8000)


def draw(path: Path, frame: int, max_pixels: int) -> bytes:
    """A JPEG of the page as a viewer shows it, which is also how a reply's boxes are given."""
    image = drawing.draw(path, frame, _DPI, max_pixels, upright=False).image
    image.thumbnail(_MAX_SIZE)
    image.info = {}
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()
