"""An image to the bytes that the encoder sees, resized exactly as the model's authors do."""

import numpy as np
import numpy.typing as npt
from PIL import Image

from galley.server.ocr.modes import Layout, Mode

Pixels = npt.NDArray[np.uint8]

_GREY = (127, 127, 127)
# Pillow's filter table takes 32 bytes for each pixel of a side: gigabytes for a 1 x N image.
_LONGEST_SIDE = 1 << 16


def resize(image: Image.Image, layout: Layout) -> tuple[Pixels, Pixels]:
    """The whole page [side, side, 3], and the uncut tiles [rows * tile, columns * tile, 3].

    Pillow releases the interpreter's lock while it resizes, so threads run this in parallel.
    """
    if max(image.size) > _LONGEST_SIDE:
        image = image.reduce((-(-image.width // _LONGEST_SIDE), -(-image.height // _LONGEST_SIDE)))
    page = np.array(_whole_page(image, layout.mode))
    if not layout.rows:
        return page, np.empty((0, 0, 3), np.uint8)
    sheet = (layout.columns * layout.mode.tile, layout.rows * layout.mode.tile)
    return page, np.array(image.resize(sheet, Image.Resampling.BICUBIC))


def _whole_page(image: Image.Image, mode: Mode) -> Image.Image:
    side = mode.side
    if mode.stretch:
        return image.resize((side, side), Image.Resampling.BICUBIC)
    # ImageOps.pad, except that a sliver keeps one pixel where that would round to none.
    width, height = (max(1, round(length / max(image.size) * side)) for length in image.size)
    view = Image.new("RGB", (side, side), _GREY)
    corner = (round((side - width) / 2), round((side - height) / 2))
    view.paste(image.resize((width, height), Image.Resampling.BICUBIC), corner)
    return view
