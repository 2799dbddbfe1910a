"""The jobs that workers run on a page: render it for the model, and crop its figures."""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageChops

from galley.server.documents import drawing
from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer import Layer
from galley.server.documents.sizing import Sizing

# A model that loops can name the same area hundreds of times.
_MAX_CROPPED_PAGES = 4


@dataclass(frozen=True, slots=True)
class PageRef:
    """One page of a file, and how to draw it."""

    path: Path
    frame: int
    dpi: int
    max_pixels: int
    sizing: Sizing | None = None  # Applies only to the picture that the model gets.

    def draw(self, upright: bool = True, layer: bool = False) -> drawing.Drawing:
        return drawing.draw(self.path, self.frame, self.dpi, self.max_pixels, upright, layer)


@dataclass(frozen=True, slots=True)
class Geometry:
    size: Size  # As the model saw the page.
    dpi: int
    quarter_turns: int


@dataclass(frozen=True, slots=True)
class Prepared:
    """A page that is ready for an OCR model, with what the checks need."""

    geometry: Geometry
    url: str | None  # None if the page is blank.
    layer: Layer | None = None


def prepare(page: PageRef, max_bytes: int, layer: bool) -> Prepared:
    drawn = page.draw(layer=layer)
    return Prepared(*_for_model(page, drawn, max_bytes, False), drawn.layer)


def region(page: PageRef, box: Box, max_bytes: int) -> str | None:
    """A part of the page as a data URI, or None if it is blank."""
    drawn = page.draw()
    return _for_model(page, drawing.Drawing(drawn.image.crop(box), drawn.dpi), max_bytes, False)[1]


def render(page: PageRef, max_bytes: int, keep_blank: bool = False) -> tuple[Geometry, str | None]:
    """The page as a data URI, or None if it is blank: a model would invent text for it."""
    return _for_model(page, page.draw(), max_bytes, keep_blank)


def _for_model(
    page: PageRef, drawn: drawing.Drawing, max_bytes: int, keep_blank: bool
) -> tuple[Geometry, str | None]:
    image = drawn.image
    geometry = Geometry(image.size, drawn.dpi, drawn.quarter_turns)
    red, green, blue = bands = image.split()
    if not keep_blank and all(low == high for low, high in (band.getextrema() for band in bands)):
        return geometry, None
    size = page.sizing.of(image.size) if page.sizing else image.size
    excess = math.prod(size) / drawing.MAX_DRAWN_PIXELS
    as_saved = size == image.size and excess <= 1 and page.path.stat().st_size <= max_bytes
    if drawn.media_type and as_saved:
        return geometry, _data_uri(drawn.media_type, page.path.read_bytes())
    if not any(ImageChops.difference(green, other).getbbox() for other in (red, blue)):
        image = green  # Grey encodes in a third of the time.
    image = image.resize(size, Image.Resampling.LANCZOS)
    if excess > 1:
        image = _shrink(image, math.sqrt(excess))
    data = _encode(image, "PNG", compress_level=1)
    if len(data) <= max_bytes:
        return geometry, _data_uri("image/png", data)
    while len(data := _jpeg(image, 95)) > max_bytes and max(image.size) > 1:
        image = _shrink(image, 1.25)
    return geometry, _data_uri("image/jpeg", data)


def crop(page: PageRef, boxes: list[Box]) -> list[str | None]:
    """JPEG data URIs. Drawing the page again is cheaper than holding it while the model reads."""
    image = page.draw().image
    area_left = _MAX_CROPPED_PAGES * image.width * image.height
    crops: list[str | None] = []
    for box in boxes:
        area_left -= box.width * box.height
        fits = area_left >= 0
        crops.append(_data_uri("image/jpeg", _jpeg(image.crop(box), 90)) if fits else None)
    return crops


def _shrink(image: Image.Image, factor: float) -> Image.Image:
    size = (max(int(image.width / factor), 1), max(int(image.height / factor), 1))
    return image.resize(size, Image.Resampling.LANCZOS)


def _jpeg(image: Image.Image, quality: int) -> bytes:
    if max(image.size) > 65_000:  # JPEG's limit.
        image = _shrink(image, max(image.size) / 65_000)
    return _encode(image, "JPEG", quality=quality, subsampling=0)


def _encode(image: Image.Image, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.info = {}  # The file's colour profile and transparency no longer describe these pixels.
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def _data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
