"""A page with its picture: where its points fall, and how it looks with some objects left out."""

import ctypes
from collections.abc import Collection

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from numpy.typing import NDArray
from PIL import Image

from galley.server.documents.geometry import Box

Grey = NDArray[np.uint8]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Of 255. Anything fainter cannot be read.
MIN_CONTRAST = 24
_FINE = 256  # PDFium converts only to whole pixels, so it is asked about a larger picture.


class Canvas:
    def __init__(self, page: pdfium.PdfPage, image: Image.Image, quarter_turns: int) -> None:
        self.page = page
        self.size = image.size
        self.grey: Grey = np.asarray(image.convert("L"))
        self._place = (0, 0, *image.size, quarter_turns)
        fine = pdfium.PdfPosConv(
            page, (0, 0, image.width * _FINE, image.height * _FINE, quarter_turns)
        )
        left, bottom, right, top = page.get_bbox()
        corners = [(left, bottom), (right, bottom), (left, top)]
        origin, *ends = np.array([fine.to_bitmap(*corner) for corner in corners]) / _FINE
        self.matrix: Floats = (ends - origin) / [[right - left or 1], [top - bottom or 1]]
        self._shift: Floats = origin - np.array([left, bottom]) @ self.matrix

    def points(self, points: Floats) -> Floats:
        """From the page's x and y, in the last axis, to pixels."""
        return np.nan_to_num(points @ self.matrix + self._shift).clip(-1e6, 1e6)

    def boxes(self, corners: Floats) -> Floats:
        """From rows of two opposite corners to left, top, right and bottom."""
        one, other = self.points(corners[:, :2]), self.points(corners[:, 2:])
        return np.hstack([np.minimum(one, other), np.maximum(one, other)])

    def box(self, rectangle: pdfium_c.FS_RECTF) -> Box | None:
        """None if it is off the page."""
        corners = [[rectangle.left, rectangle.top, rectangle.right, rectangle.bottom]]
        box = Box(*self.boxes(np.array(corners))[0].clip(0, self.size * 2).astype(int).tolist())
        return box if box.width and box.height else None

    def without(self, objects: Collection[int]) -> Grey:
        """`objects` are the addresses of page objects."""
        handles = [ctypes.cast(address, pdfium_c.FPDF_PAGEOBJECT) for address in objects]
        for handle in handles:
            pdfium_c.FPDFPageObj_SetIsActive(handle, False)
        bitmap = pdfium.PdfBitmap.new_native(*self.size, pdfium_c.FPDFBitmap_BGRx, True)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *self.size)
        flags = pdfium_c.FPDF_ANNOT | pdfium_c.FPDF_REVERSE_BYTE_ORDER
        pdfium_c.FPDF_RenderPageBitmap(bitmap, self.page, *self._place, flags)
        if self.page.formenv:
            pdfium_c.FPDF_FFLDraw(self.page.formenv, bitmap, self.page, *self._place, flags)
        for handle in handles:
            pdfium_c.FPDFPageObj_SetIsActive(handle, True)
        return np.asarray(bitmap.to_pil().convert("L"))


def differs(one: Grey, other: Grey) -> Flags:
    flags: Flags = np.maximum(one, other) - np.minimum(one, other) >= MIN_CONTRAST
    return flags
