"""A drawn picture as a model gets it: as pixels, or in a data URI."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from galley.server.core.types import Pixels
from galley.server.documents.drawing import MAX_DRAWN_PIXELS
from galley.server.documents.geometry import Size


def pixels(image: Image.Image, size: Size) -> Pixels:
    """An RGB picture at `size`."""
    return np.atleast_3d(np.array(_fitted(image, size)))


def for_chat(image: Image.Image, size: Size, max_bytes: int) -> str:
    """An RGB picture at `size`, without loss if that fits `max_bytes`."""
    image = _fitted(image, size)
    data = _encode(image, "PNG", compress_level=1)
    if len(data) <= max_bytes:
        return data_uri("image/png", data)
    while len(data := jpeg(image, 95)) > max_bytes and max(image.size) > 1:
        image = _shrink(image, 1.25)
    return data_uri("image/jpeg", data)


def jpeg(image: Image.Image, quality: int) -> bytes:
    if max(image.size) > 65_000:  # JPEG's limit.
        image = _shrink(image, max(image.size) / 65_000)
    return _encode(image, "JPEG", quality=quality, subsampling=0)


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _fitted(image: Image.Image, size: Size) -> Image.Image:
    colours: list[Any] = image.getcolors(256) or []
    if colours and all(red == green == blue for _, (red, green, blue) in colours):
        image = image.getchannel("G")  # Grey is a third of the work from here on.
    if size != image.size:
        image = image.resize(size, Image.Resampling.LANCZOS)
    if (excess := image.width * image.height / MAX_DRAWN_PIXELS) > 1:
        image = _shrink(image, math.sqrt(excess))
    return image


def _shrink(image: Image.Image, factor: float) -> Image.Image:
    size = (max(int(image.width / factor), 1), max(int(image.height / factor), 1))
    return image.resize(size, Image.Resampling.LANCZOS)


def _encode(image: Image.Image, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.info = {}  # The file's colour profile and transparency no longer describe these pixels.
    image.save(buffer, image_format, **options)
    return buffer.getvalue()
