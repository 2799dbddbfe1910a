"""Draws a page's blocks over the page, and where it was mended or is in doubt."""

import io

from PIL import Image, ImageColor, ImageDraw, ImageFont

from galley.server.documents.geometry import Box, Size
from galley.server.documents.jobs import PageRef
from galley.server.ocr.schema import Corners, OcrPage

COLOURS = {
    "text": "#1f6feb",
    "title": "#cf222e",
    "list": "#0a7f86",
    "table": "#1a7f37",
    "image": "#bc4c00",
    "caption": "#8250df",
    "equation": "#bf3989",
    "code": "#7d4e00",
}
DEFAULT_COLOUR = "#57606a"
FINDING_COLOURS = {"doubt": "#ff0080", "mended": "#bf8700"}


def draw(ref: PageRef, read: OcrPage) -> bytes:
    """A PNG on which each block has its type and its place in the reading order."""
    page = ref.draw(upright=False).image
    size = (read.dimensions.width, read.dimensions.height) if read.dimensions else page.size
    if page.size != size:
        page = page.resize(size, Image.Resampling.LANCZOS)
    unit = max(max(size) / 800, 1)
    font = ImageFont.load_default(round(9 * unit))
    pen = ImageDraw.Draw(page, "RGBA")
    marks = [
        (f"{number} {block.type}", _box(block), COLOURS.get(block.type, DEFAULT_COLOUR), 1)
        for number, block in enumerate(read.blocks or (), 1)
        if _box(block) != (0, 0, *size)  # A block that had no box has the whole page's corners.
    ]
    marks += [
        (f"{found.status}: {found.kind.replace('_', ' ')}", _box(found), colour, 3)
        for found in read.findings
        if (colour := FINDING_COLOURS.get(found.status))
    ]
    for _, box, colour, weight in marks:
        fill = None if box == (0, 0, *size) else (*ImageColor.getrgb(colour)[:3], 24)
        pen.rectangle(box, fill=fill, outline=colour, width=round(weight * unit))
    taken = [box for _, box, _, _ in marks]
    for label, box, colour, _ in marks:
        tag = _place(box, round(font.getlength(label) + 4 * unit), round(12 * unit), size, taken)
        taken.append(tag)
        pen.rectangle(tag, fill=colour)
        pen.text((tag.left + 2 * unit, tag.top), label, fill="white", font=font)
    buffer = io.BytesIO()
    page.info = {}
    page.save(buffer, "PNG")
    return buffer.getvalue()


def _box(at: Corners) -> Box:
    return Box(at.top_left_x, at.top_left_y, at.bottom_right_x, at.bottom_right_y)


def _place(box: Box, width: int, height: int, size: Size, taken: list[Box]) -> Box:
    """Beside, above or below the box: wherever the tag hides the least."""
    corners = (
        (box.left - width, box.top),
        (box.left, box.top - height),
        (box.right, box.top),
        (box.left, box.bottom),
    )
    spots = []
    for x, y in corners:
        left, top = max(min(x, size[0] - width), 0), max(min(y, size[1] - height), 0)
        spots.append(Box(left, top, left + width, top + height))
    return min(spots, key=lambda spot: sum(_overlap(spot, other) for other in taken))


def _overlap(one: Box, other: Box) -> int:
    width = min(one.right, other.right) - max(one.left, other.left)
    height = min(one.bottom, other.bottom) - max(one.top, other.top)
    return max(width, 0) * max(height, 0)
