"""The pictures on a PDF's page. PDFium silently draws a damaged one in part, or not at all."""

import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from galley.server.documents.geometry import Box

# Shares of the page. Smaller pictures are bullets and rules.
_LEAST_SHARE = 0.002
_LARGE_SHARE = 0.2
_MAX_CHECKED = 32
_MAX_DEPTH = 8
# In a JPEG's pixel data, 0xFF comes only before a zero, a restart or the end.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xdc\xff]")
_PIECE = 1 << 14


class Pictures(NamedTuple):
    share: float  # Of the page's area.
    damaged: list[Box]


def inspect(page: pdfium.PdfPage, image: Image.Image, quarter_turns: int) -> Pictures:
    """`image` is the drawn page."""
    place = pdfium.PdfPosConv(page, (0, 0, *image.size, quarter_turns))
    found = []
    for handle, matrix in _pictures(page, page, pdfium.PdfMatrix(), 0):
        left, bottom, right, top = matrix.on_rect(0, 0, 1, 1)
        xs, ys = zip(place.to_bitmap(left, bottom), place.to_bitmap(right, top), strict=True)
        box = Box(
            max(min(xs), 0), max(min(ys), 0), min(max(xs), image.width), min(max(ys), image.height)
        )
        if box.width > 0 and box.height > 0:
            found.append((box.width * box.height / (image.width * image.height), box, handle))
    damaged = [
        box
        for share, box, handle in sorted(found, key=lambda item: -item[0])[:_MAX_CHECKED]
        if share >= _LEAST_SHARE and _is_damaged(pdfium.PdfObject(handle, page), share, image, box)
    ]
    return Pictures(sum(share for share, _, _ in found), damaged)


def _pictures(
    page: pdfium.PdfPage, holder: Any, outer: pdfium.PdfMatrix, depth: int
) -> Iterator[tuple[Any, pdfium.PdfMatrix]]:
    """`get_objects` wraps every path of a map, and places a form's objects in the form only."""
    count = pdfium_c.FPDFFormObj_CountObjects if depth else pdfium_c.FPDFPage_CountObjects
    get = pdfium_c.FPDFFormObj_GetObject if depth else pdfium_c.FPDFPage_GetObject
    for index in range(count(holder)):
        kind = pdfium_c.FPDFPageObj_GetType(handle := get(holder, index))
        if kind in (pdfium_c.FPDF_PAGEOBJ_IMAGE, pdfium_c.FPDF_PAGEOBJ_FORM):
            matrix = pdfium.PdfObject(handle, page).get_matrix().multiply(outer)
            if kind == pdfium_c.FPDF_PAGEOBJ_IMAGE:
                yield handle, matrix
            elif depth < _MAX_DEPTH:
                yield from _pictures(page, handle, matrix, depth + 1)


def _is_damaged(picture: pdfium.PdfImage, share: float, image: Image.Image, box: Box) -> bool:
    filters = picture.get_filters()
    if filters[-1:] == ["DCTDecode"] and not _jpeg_ends(
        bytes(picture.get_data(decode_simple=True))
    ):
        return True
    large = share >= _LARGE_SHARE
    if filters == ["FlateDecode"] and large and not _inflates(bytes(picture.get_data())):
        return True
    # Decoding costs as much as drawing did, so it is left out where plainly something was drawn.
    sample = image.resize((64, 64), Image.Resampling.NEAREST, box).convert("L")
    if max(sample.histogram()) < 0.85 * 64 * 64:
        return False
    if bitmap := pdfium_c.FPDFImageObj_GetBitmap(picture):
        pdfium_c.FPDFBitmap_Destroy(bitmap)
    return not bitmap


def _jpeg_ends(data: bytes) -> bool:
    last_scan = data.rfind(b"\xff\xda")
    marker = _JPEG_MARKER.search(data, last_scan + 2)
    return last_scan >= 0 and marker is not None and marker[0] == b"\xff\xd9"


def _inflates(data: bytes) -> bool:
    """Without the checksum, which many programs get wrong."""
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for start in range(2, len(data), _PIECE):
            stream.decompress(data[start : start + _PIECE])
    except zlib.error:
        return False
    return stream.eof
