"""What a scan's pixels say before any model reads it: blank or not, and which way is up."""

from dataclasses import dataclass

from PIL import Image

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.documents.pixels.ink import Ink, Mask, measure, neighbours
from galley.server.documents.pixels.survey import Survey, survey

# Punched holes, staples and the scanner's lid lie within this share of an edge.
_MARGIN = 0.08


@dataclass(frozen=True)
class Scan:
    ink: Ink
    survey: Survey
    blank: bool

    @property
    def turns(self) -> int:
        """The clockwise quarter turns that it is given."""
        return 0 if self.blank else self.survey.turns


def examine(image: Image.Image) -> Scan:
    grey = image.convert("L")
    ink = measure(grey)
    faint = not dark_marks(ink).any()
    found = survey(grey, ink, faint)
    blank = faint and _is_blank(ink, found)
    # Yellow on white has hardly any contrast in grey.
    blank = blank and not any(dark_marks(measure(band)).any() for band in image.split()[::2])
    return Scan(ink, found, blank)


def turned(image: Image.Image, quarter_turns: int) -> Image.Image:
    return image.rotate(-90 * quarter_turns, expand=True)


def orientation(scan: Scan) -> list[Finding]:
    found = scan.survey
    if found.is_unsure:
        message = "The page may have been read sideways or upside down."
        return [Finding("doubt", "orientation", message)]
    if scan.turns:
        message = f"The page was turned clockwise by {90 * scan.turns} degrees to be read."
        return [Finding("mended", "orientation", message)]
    if found.is_mirrored:
        return [Finding("doubt", "orientation", "The page's text seems to be mirrored.")]
    return [Finding("checked", "orientation", "The page is upright.")] if found.em else []


def dark_marks(ink: Ink) -> Mask:
    """Away from the edges, and larger than a speck of dust, which fills one cell at most."""
    return (neighbours(ink.weight >= 35) >= 2) & inner(ink)


def _is_blank(ink: Ink, found: Survey) -> bool:
    """Show-through is mirrored or too blurred to read. A faint line of the page's own is not."""
    if found.has_letters:
        return False
    # Such as a signature in pencil.
    faint = (neighbours(ink.weight >= 10) >= 4) & inner(ink)
    return bool(found.mirrored >= 1.5 or (faint.sum() < 12 and found.writing < 3))


def inner(ink: Ink) -> Mask:
    width, height = ink.size
    margin = int(min(width, height) * _MARGIN)
    return ink.within([Box(margin, margin, width - margin, height - margin)])
