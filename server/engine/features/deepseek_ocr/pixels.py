"""Turns an image into the bytes that the encoder sees, resized exactly as its authors do.

The frontend packs an image and the worker unpacks it. Either of the two may do the resizing.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

from galley.server.core.images import from_pixels
from galley.server.core.types import Pixels
from galley.server.engine.features.deepseek_ocr.modes import Layout

Page: TypeAlias = "Image.Image | Pixels"
Resize = Callable[[torch.Tensor, int, int], torch.Tensor]

_GREY = 127
# Pillow's filter table takes 32 bytes for each pixel of a side: gigabytes for a 1 x N image.
_MAX_SIDE = 1 << 16
# The worker resizes an image of up to this many times its views' pixels, such as A4 at 300 dpi.
# That bounds a batch's GPU memory.
_MAX_SHRINKING = 3
# Beyond this ratio of its sides an image is a sliver, for which resizing the width first is slow.
_MAX_ASPECT = 32


class Packed(NamedTuple):
    """One image; the names are those of the model's arguments, which get a batch of each."""

    pages: torch.Tensor  # uint8 [height, width, 3 or 1]: the image itself, or fitted to its view
    sheets: torch.Tensor  # the uncut tiles; empty if there are none, or if the worker makes them
    sizes: torch.Tensor  # the view's side, then width and height of the fitted page and the sheet


def size_of(page: Page) -> tuple[int, int]:
    return page.size if isinstance(page, Image.Image) else (page.shape[1], page.shape[0])


def pack(page: Page, layout: Layout, *, worker_resizes: bool) -> Packed:
    """Pillow releases the interpreter's lock while it resizes, so threads run this in parallel."""
    if max(size := size_of(page)) > _MAX_SIDE:
        page = _image(page).reduce((-(-size[0] // _MAX_SIDE), -(-size[1] // _MAX_SIDE)))
        size = page.size
    side, tile = layout.mode.side, layout.mode.tile
    fitted, sheet = (side, side), (layout.columns * tile, layout.rows * tile)
    if not layout.mode.stretch:
        # As ImageOps.pad, except that a sliver keeps one pixel where that would round to none.
        width, height = (max(1, round(length / max(size) * side)) for length in size)
        fitted = (width, height)
    sizes = torch.tensor([side, *fitted, *sheet])
    nothing = torch.empty(0, 0, 3, dtype=torch.uint8)

    modest = size[0] * size[1] <= _MAX_SHRINKING * (side * side + sheet[0] * sheet[1])
    if worker_resizes and modest and not _is_sliver(size):
        octets = _octets(page) if isinstance(page, Image.Image) else page
        return Packed(torch.from_numpy(octets), nothing, sizes)
    image = _image(page)
    return Packed(
        _resized(image, fitted), _resized(image, sheet) if layout.rows else nothing, sizes
    )


def by_field(batch: list[Packed]) -> dict[str, list[torch.Tensor]]:
    return {name: [getattr(each, name) for each in batch] for name in Packed._fields}


def unpack(packed: Packed, resize: Resize | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole page [side, side, 3], and the uncut tiles [rows * tile, columns * tile, 3]."""
    page, sheet, sizes = packed
    side, width, height, sheet_width, sheet_height = sizes.tolist()
    if resize is not None:
        if sheet_height and not len(sheet):
            sheet = resize(page, sheet_width, sheet_height).expand(-1, -1, 3).contiguous()
        page = resize(page, width, height)
    view = page.new_full((side, side, 3), _GREY)
    left, top = round((side - width) / 2), round((side - height) / 2)
    view[top : top + height, left : left + width] = page
    return view, sheet


def _image(page: Page) -> Image.Image:
    return page if isinstance(page, Image.Image) else from_pixels(page)


def _octets(image: Image.Image) -> Pixels:
    """One channel if the image is grey. `np.array(image)` would hold the GIL for milliseconds."""
    padded = np.empty((image.height, image.width, 4), np.uint8)
    view = Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1)
    view.readonly = 0
    view.paste(image)
    red, green, blue, _ = np.moveaxis(padded, -1, 0)
    grey = np.array_equal(red, green) and np.array_equal(red, blue)
    return np.stack([red] if grey else [red, green, blue], axis=-1)


def _is_sliver(size: tuple[int, int]) -> bool:
    return max(size) > _MAX_ASPECT * min(size)


def _resized(image: Image.Image, size: tuple[int, int]) -> torch.Tensor:
    # Width first, like the kernel. Pillow 13 may start with the height, which rounds differently.
    if not _is_sliver(image.size):
        image = image.resize((size[0], image.height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC)))
