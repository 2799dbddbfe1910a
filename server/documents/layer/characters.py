"""A page's characters as arrays.

PDFium answers for one character at a time. With plain addresses for arguments, and `map` for the
loop, a call costs a fraction of what it does through pypdfium2's types.
"""

import ctypes
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium_c
from numpy.typing import NDArray

from galley.server.documents.layer.canvas import Canvas, Flags, Floats, Ints

_ADDRESS = ctypes.c_void_p
_UNPAINTED = (pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium_c.FPDF_TEXTRENDERMODE_CLIP)
# Where a font's tall glyphs are outside this share of its stated size, the size is wrong.
_PLAUSIBLE_HEIGHTS = (0.35, 1.4)
_USUAL_HEIGHT = 0.72


def _plain(function: Any, result: Any, *arguments: Any) -> Callable[..., Any]:
    address = ctypes.cast(function, _ADDRESS).value
    assert address
    return ctypes.PYFUNCTYPE(result, _ADDRESS, *arguments)(address)


_unicode = _plain(pdfium_c.FPDFText_GetUnicode, ctypes.c_uint, ctypes.c_int)
_owner = _plain(pdfium_c.FPDFText_GetTextObject, ctypes.c_size_t, ctypes.c_int)
_box = _plain(pdfium_c.FPDFText_GetCharBox, ctypes.c_int, ctypes.c_int, *[_ADDRESS] * 4)
_loose_box = _plain(pdfium_c.FPDFText_GetLooseCharBox, ctypes.c_int, ctypes.c_int, _ADDRESS)
_origin = _plain(pdfium_c.FPDFText_GetCharOrigin, ctypes.c_int, ctypes.c_int, _ADDRESS, _ADDRESS)
_matrix = _plain(pdfium_c.FPDFText_GetMatrix, ctypes.c_int, ctypes.c_int, _ADDRESS)
_size = _plain(pdfium_c.FPDFText_GetFontSize, ctypes.c_double, ctypes.c_int)
_mode = _plain(pdfium_c.FPDFTextObj_GetTextRenderMode, ctypes.c_int)
_font = _plain(pdfium_c.FPDFTextObj_GetFont, ctypes.c_size_t)
_is_embedded = _plain(pdfium_c.FPDFFont_GetIsEmbedded, ctypes.c_int)


class Characters:
    """Each array has a row for each character of `text`."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._page = canvas.page.get_textpage()
        self._handle = ctypes.cast(self._page.raw, _ADDRESS).value
        every = range(self._page.count_chars())
        self.codes: Ints = self._values(_unicode, every, np.int64)
        self.codes[(self.codes == 0) | (self.codes > 0x10FFFF)] = 0xFFFD
        self.text = self.codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        self.owners: Ints = self._values(_owner, every, np.int64)  # Text objects, or 0.
        corners = self._filled(_box, every, np.float64, 4, 4)[:, [0, 2, 1, 3]]
        self.boxes = canvas.boxes(corners)  # Tight around each glyph.

        owners, firsts, places = np.unique(self.owners, return_index=True, return_inverse=True)
        addresses, firsts = owners.tolist(), firsts.tolist()
        self.painted: Flags = ~np.isin([*map(_mode, addresses)], _UNPAINTED)[places]
        self.painted &= self.owners != 0
        fonts, numbers = np.unique(np.array([*map(_font, addresses)], int), return_inverse=True)
        self.fonts: Ints = numbers[places]
        self.embedded: Flags = np.array([*map(_is_embedded, fonts.tolist())], bool)[self.fonts]
        matrices = self._filled(_matrix, firsts, np.float32, 6, 1)
        along, up = (np.nan_to_num(matrices[:, at : at + 2] @ canvas.matrix) for at in (0, 2))
        self.upright: Flags = (along[:, 0] > 8 * abs(along[:, 1]))[places]
        sizes = abs(self._values(_size, firsts, np.float64)) * np.hypot(*up.T)
        self.sizes: Floats = np.nan_to_num(sizes).clip(0.01, 1e5)[places]
        self._correct_sizes()

    def baselines(self, indices: list[int]) -> Floats:
        return self._canvas.points(self._filled(_origin, indices, np.float64, 2, 2))[:, 1]

    def cells(self, indices: list[int]) -> Floats:
        """The room that each character takes, even one that has no glyph."""
        corners = self._filled(_loose_box, indices, np.float32, 4, 1)
        return self._canvas.boxes(corners.astype(np.float64))

    def _correct_sizes(self) -> None:
        """A Type 3 font, as older TeX files have, may scale its glyphs by any factor."""
        shares = (self.boxes[:, 3] - self.boxes[:, 1]) / self.sizes
        usable = self.upright & (self.codes > ord("/")) & (shares > 0.01)
        for font in np.unique(self.fonts[usable]):
            own = np.sort(shares[usable & (self.fonts == font)])
            tall = own[len(own) * 9 // 10]
            has_letters = len(np.unique(self.codes[self.fonts == font])) > 9  # A minus is low.
            if tall > _PLAUSIBLE_HEIGHTS[1] or (has_letters and tall < _PLAUSIBLE_HEIGHTS[0]):
                self.sizes[self.fonts == font] *= tall / _USUAL_HEIGHT

    def _values(self, function: Any, indices: Iterable[int], kind: type) -> NDArray[Any]:
        return np.fromiter(map(function, repeat(self._handle), indices), kind)

    def _filled(
        self, function: Any, indices: range | list[int], kind: type, width: int, pointers: int
    ) -> NDArray[Any]:
        """Has `function` write a row of `width` numbers for each character, through `pointers`."""
        rows: NDArray[Any] = np.zeros((len(indices), width), kind)
        start, step = rows.ctypes.data, width * rows.itemsize
        columns = (
            range(start + column * rows.itemsize, start + rows.nbytes, step)
            for column in range(pointers)
        )
        list(map(function, repeat(self._handle), indices, *columns))
        return rows
