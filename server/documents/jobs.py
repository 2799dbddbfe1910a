"""The jobs that workers run on a page: prepare it for a model, and crop parts of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from galley.server.core.errors import ApiError, invalid
from galley.server.core.types import Pixels
from galley.server.documents import drawing, encoding
from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer import Layer
from galley.server.documents.pixels import cutting, gaps
from galley.server.documents.pixels.ink import measure
from galley.server.documents.pixels.page import Scan, examine, orientation, turned
from galley.server.documents.sizing import Sizing

# A model that loops can name the same area hundreds of times.
_MAX_CROPPED_PAGES = 4
MAX_PARTS = 100
# A PDF's own text is not looked at for cutting on a page of an ordinary shape, up to A3.
_ORDINARY_INCHES = 18
_ORDINARY_SHAPE = 3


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


class Part(NamedTuple):
    box: Box
    pixels: Pixels


@dataclass(frozen=True, slots=True)
class Prepared:
    """A page that is ready for an OCR model, with what the checks need."""

    geometry: Geometry
    parts: list[Part]  # In reading order. Most pages have one, and a blank page none.
    layer: Layer | None = None
    scan: Scan | None = None
    findings: list[Finding] = field(default_factory=list)


def prepare(page: PageRef, layer: bool) -> Prepared:
    drawn, scan = _upright(page, layer)
    geometry = Geometry(drawn.image.size, drawn.dpi, drawn.quarter_turns)
    blank = scan.blank if scan else _is_plain(drawn.image)
    damage = "A picture in the PDF is damaged and could not be drawn."
    if blank and drawn.damaged:
        message = f"{damage} Download or scan the file again."
        raise invalid(message, param="document", code="invalid_document")
    findings = [Finding("doubt", "undrawn_picture", damage, box) for box in drawn.damaged]
    if blank:
        # A model would invent text for it.
        findings = [Finding("checked", "blank", "The page is blank.")] if scan else []
        return Prepared(geometry, [], drawn.layer, None, findings)
    findings += orientation(scan) if scan else []
    if cuts := _cuts(drawn, scan):
        crops = ((box, drawn.image.crop(box)) for box in cuts.parts)
        parts = [
            Part(box, _pixels(page, crop))
            for box, crop in crops
            if not (examine(crop).blank if scan else _is_plain(crop))
        ]
        findings += cuts.findings()
    else:
        parts = [Part(Box(0, 0, *geometry.size), _pixels(page, drawn.image))]
    return Prepared(geometry, parts, drawn.layer, scan, findings)


def region(page: PageRef, box: Box) -> "Pixels | None":
    """A part of the page, or None if it is blank."""
    part = _upright(page)[0].image.crop(box)
    return None if _is_plain(part) else _pixels(page, part)


def unread(
    page: PageRef, scan: Scan, covered: Sequence[Box], tables: Sequence[Box]
) -> list[tuple[gaps.Gap, Part | None]]:
    """Each island of ink outside `covered`, with a picture if it is to be read."""
    if not (islands := gaps.islands(scan, covered, tables)):
        return []
    found = gaps.sort_out(turned(page.draw().image, scan.turns), scan, covered, islands)
    return [(gap, sheet and Part(sheet[0], _pixels(page, sheet[1]))) for gap, sheet in found]


def render(page: PageRef, max_bytes: int) -> str:
    """The page as a data URI, for a chat."""
    drawn = page.draw()
    size = _size(page, drawn.image)
    unchanged = size == drawn.image.size and math.prod(size) <= drawing.MAX_DRAWN_PIXELS
    if drawn.media_type and unchanged and page.path.stat().st_size <= max_bytes:
        return encoding.data_uri(drawn.media_type, page.path.read_bytes())
    return encoding.for_chat(drawn.image, size, max_bytes)


def crop(page: PageRef, boxes: list[Box]) -> list[str | None]:
    """JPEG data URIs. Drawing the page again is cheaper than holding it while the model reads."""
    image = _upright(page)[0].image
    area_left = _MAX_CROPPED_PAGES * image.width * image.height
    crops: list[str | None] = []
    for box in boxes:
        area_left -= box.width * box.height
        data = encoding.jpeg(image.crop(box), 90) if area_left >= 0 else None
        crops.append(encoding.data_uri("image/jpeg", data) if data else None)
    return crops


def _upright(page: PageRef, layer: bool = False) -> tuple[drawing.Drawing, Scan | None]:
    """The page as an OCR model sees it. A scan is turned the same way each time."""
    drawn = page.draw(layer=layer)
    if not drawn.is_scan:
        return drawn, None
    scan = examine(drawn.image)
    if not scan.turns:
        return drawn, scan
    image = turned(drawn.image, scan.turns)
    damaged = [box.turned_back(-scan.turns % 4, drawn.image.size) for box in drawn.damaged]
    # Any text that the PDF has runs another way than the print, so it says nothing about it.
    quarter_turns = (drawn.quarter_turns + scan.turns) % 4
    drawn = drawing.Drawing(image, drawn.dpi, quarter_turns, damaged=damaged)
    return drawn, replace(scan, ink=measure(image.convert("L")))


def _cuts(drawn: drawing.Drawing, scan: Scan | None) -> cutting.Cuts | None:
    size = width, height = drawn.image.size
    if not scan and max(size) <= _ORDINARY_INCHES * drawn.dpi and height <= _ORDINARY_SHAPE * width:
        return None
    scan = scan or examine(drawn.image)
    if not cutting.is_too_long(size, scan.survey.em):
        return None
    cuts = cutting.cut(drawn.image.convert("L"), scan.survey.em, scan.ink.least)
    if len(cuts.parts) > MAX_PARTS:
        message = f"The page would be read in over {MAX_PARTS} parts; split it into several pages."
        raise ApiError(413, message, code="document_too_large", param="document")
    return cuts if len(cuts.parts) > 1 else None


def _is_plain(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


def _size(page: PageRef, image: Image.Image) -> Size:
    return page.sizing.of(image.size) if page.sizing else image.size


def _pixels(page: PageRef, image: Image.Image) -> Pixels:
    return encoding.pixels(image, _size(page, image))
