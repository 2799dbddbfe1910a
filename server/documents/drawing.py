"""Counts and draws the pages of a PDF or an image file.

This runs in worker processes only: PDFium is not thread-safe, and a file can crash or hang it.
Each call opens the file anew, because an open PDF keeps every object that it has ever parsed.
"""

import io
import math
import mmap
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import ExifTags, Image

from galley.server.core import images
from galley.server.core.errors import ApiError, invalid
from galley.server.documents import layer as text_layer
from galley.server.documents import pictures
from galley.server.documents.geometry import Box
from galley.server.documents.kinds import is_pdf

# More than any model reads. Scanners often save one pixel as one point, giving huge PDF pages.
MAX_DRAWN_PIXELS = 16_000_000
MIN_DPI = 36
MAX_FRAMES = 20_000

_PDF_OBJECT = re.compile(rb"\d[ \r\n]\d{1,5}[ \r\n]obj")
_SAMPLED_CHARACTERS = 200
_MAX_STAMP_CHARACTERS = 300


@dataclass(frozen=True)
class Drawing:
    image: Image.Image
    dpi: int
    quarter_turns: int = 0  # Clockwise turns from how a viewer shows the page.
    media_type: str | None = None  # Set if the file has exactly these pixels and can be sent as is.
    layer: text_layer.Layer | None = None  # A PDF's own text, if it was asked for.
    is_scan: bool = True  # False for a PDF's page that is mostly its own text.
    damaged: Sequence[Box] = ()  # A PDF's pictures that could not be drawn whole.


def list_pages(path: Path, max_pixels: int) -> list[int]:
    """The number of each page's frame in the file. Refuses a file that cannot be read."""
    if is_pdf(path):
        _check_pdf_ends(path)
        with open_pdf(path) as document:
            return list(range(len(document)))
    with _image_errors(), images.open_file(path) as image, images.reader_errors():
        images.check_size(image.size, max_pixels)
        # The other formats' further frames are animation, depth maps or previews.
        if image.format != "TIFF":
            return [image.tell()]
        return _tiff_pages(image, path.stat().st_size)


def draw(
    path: Path, frame: int, dpi: int, max_pixels: int, upright: bool = True, layer: bool = False
) -> Drawing:
    if is_pdf(path):
        with open_pdf(path) as document:
            return _draw_pdf(
                document[frame], dpi, min(max_pixels, MAX_DRAWN_PIXELS), upright, layer
            )
    with _image_errors(), images.open_file(path) as image, images.reader_errors():
        image.seek(frame)
        dpi = _stated_dpi(image) or dpi
        page = images.to_rgb(image, max_pixels)
        plain = page is image and image.format in ("PNG", "JPEG", "WEBP")
        media_type = image.get_format_mimetype() if plain else None  # type: ignore[attr-defined]
        return Drawing(page, dpi, media_type=media_type)


def excerpt(path: Path, frame: int, max_pixels: int) -> bytes:
    """One page as a separate file that draws the same pixels."""
    buffer = io.BytesIO()
    if is_pdf(path):
        # A page copied into a new PDF would lose its form's values and show its hidden layers.
        with open_pdf(path) as document:
            for other in reversed(range(len(document))):
                if other != frame:
                    document.del_page(other)
            document.save(buffer)
    else:
        drawing = draw(path, frame, 0, max_pixels)
        drawing.image.info = {}
        drawing.image.save(buffer, "PNG", dpi=(drawing.dpi, drawing.dpi))
    return buffer.getvalue()


def _invalid(message: str, code: str = "invalid_document") -> ApiError:
    return invalid(message, param="document", code=code)


@contextmanager
def _image_errors() -> Iterator[None]:
    try:
        yield
    except images.TooManyPixelsError as error:
        raise ApiError(413, str(error), code="document_too_large", param="document") from None
    except images.ImageError as error:
        raise _invalid(str(error)) from None


def _tiff_pages(image: Image.Image, file_size: int) -> list[int]:
    tag = ExifTags.Base
    frames: list[int] = []
    for frame in range(MAX_FRAMES + 1):
        try:
            image.seek(frame)
        except EOFError:
            # Pillow also raises this, after a warning, at a truncated directory.
            if image.tag_v2.next:  # type: ignore[attr-defined]
                raise images.ImageError(f"The TIFF is cut off at page {len(frames)}.") from None
            return frames or [0]
        tags = image.tag_v2  # type: ignore[attr-defined]
        starts = tags.get(tag.StripOffsets) or tags.get(tag.TileOffsets, ())
        lengths = tags.get(tag.StripByteCounts) or tags.get(tag.TileByteCounts, ())
        if any(start + length > file_size for start, length in zip(starts, lengths, strict=False)):
            raise images.ImageError(f"The TIFF is cut off at page {len(frames)}.")
        if not tags.get(tag.NewSubfileType, 0) & 0b101:  # Neither a thumbnail nor a mask.
            frames.append(frame)
    raise images.ImageError(f"The TIFF has more than {MAX_FRAMES:,} frames; split it.")


def _stated_dpi(image: Image.Image) -> int | None:
    dpi = max(map(float, image.info.get("dpi") or (0,)))
    return round(dpi) if MIN_DPI <= dpi <= 10_000 else None


def _check_pdf_ends(path: Path) -> None:
    """PDFium silently repairs a truncated file, and draws the lost pages blank."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = max(data.rfind(b"startxref"), data.rfind(b"%%EOF"))
        # A PDF written by hand may stop at its trailer.
        end = max(end, data.rfind(b"trailer<<"), data.rfind(b"\ntrailer"))
        if end < 0 or _PDF_OBJECT.search(data, end):
            raise _invalid("The PDF is cut off: its end is missing. Download or export it again.")


@contextmanager
def open_pdf(path: Path) -> Iterator[pdfium.PdfDocument]:
    # For a PDF without pages, pypdfium2's own loader reports the error of some earlier file.
    if not (handle := pdfium_c.FPDF_LoadDocument(bytes(path), None)):
        if pdfium_c.FPDF_GetLastError() in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            message = "The PDF is encrypted; save a copy without the password."
            raise _invalid(message, "encrypted_document")
        raise _invalid("The PDF is damaged. Download or export it again.")
    try:
        with pdfium.PdfDocument(handle) as document:
            if not len(document):
                raise _invalid("The PDF has no pages.")
            if document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
                # Its only page says "Please wait...".
                raise _invalid("The PDF is a dynamic XFA form; print it to a plain PDF first.")
            document.init_forms()  # Without this, a form's values are not drawn.
            yield document
    except pdfium.PdfiumError as error:
        raise _invalid(f"The PDF is damaged: {error}") from None


def _draw_pdf(
    page: pdfium.PdfPage, dpi: int, max_pixels: int, upright: bool, layer: bool
) -> Drawing:
    width, height = page.get_size()
    while math.ceil(width * dpi / 72) * math.ceil(height * dpi / 72) > max_pixels:
        dpi -= 1
        if dpi < MIN_DPI:
            raise ApiError(
                413,
                f"The page measures {width / 72:.0f}x{height / 72:.0f} inches, which is over "
                f"{max_pixels:,} pixels even at {MIN_DPI} dpi; scale it down.",
                code="document_too_large",
                param="document",
            )
    text = page.get_textpage()
    quarter_turns = _turns_to_upright(page, text) if upright else 0
    bitmap = page.render(scale=dpi / 72, rotation=90 * quarter_turns, rev_byteorder=True)
    if (image := bitmap.to_pil()).mode != "RGB":
        image = image.convert("RGB")
    share, damaged = pictures.inspect(page, image, quarter_turns)
    # A scan may have a stamp, or hidden text. Writing that is drawn as shapes has no text at all.
    count = text.count_chars()
    is_scan = not count or share >= (0.05 if count < _MAX_STAMP_CHARACTERS else 0.5)
    words = text_layer.read(page, image, quarter_turns) if layer else None
    return Drawing(image, dpi, quarter_turns, layer=words, is_scan=is_scan, damaged=damaged)


def _turns_to_upright(page: pdfium.PdfPage, text: pdfium.PdfTextPage) -> int:
    """Models cannot read sideways, and a PDF's own text says which way is up."""
    count = text.count_chars()
    angles = Counter(
        round(pdfium_c.FPDFText_GetCharAngle(text, index) / (math.pi / 2)) % 4
        for index in range(0, count, 1 + count // _SAMPLED_CHARACTERS)
        if not pdfium_c.FPDFText_IsGenerated(text, index)
    )
    if not angles:
        return 0
    ((angle, votes),) = angles.most_common(1)
    quarter_turns: int = -(angle + page.get_rotation() // 90) % 4
    if not quarter_turns or votes < 0.8 * angles.total():
        return 0
    # On a scan, the only text may be a stamp along the margin.
    found = page.get_objects(filter=[pdfium_c.FPDF_PAGEOBJ_IMAGE])
    return 0 if count < _MAX_STAMP_CHARACTERS and next(found, None) else quarter_turns
