"""The ink on a scan that no block of the model's reply covers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from galley.server.documents.geometry import Box
from galley.server.documents.pixels.ink import neighbours
from galley.server.documents.pixels.page import Scan, dark_marks, inner, turned
from galley.server.documents.pixels.survey import survey

# In letter heights: the length of three letters, and the areas of their ink and of a signature's.
_LEAST_LENGTH = 1.5
_LEAST_TEXT = 0.6
_LEAST_FIGURE = 8
_LEAST_SHEET = 40
MAX_READ = 4
_MAX_LOOKED_AT = 24
_POINTS = 200
_SOME_WORDS = 8  # In patches.


class Gap(NamedTuple):
    box: Box
    points: NDArray[np.int64]  # Of its ink, [N, 2].
    is_text: bool = True
    is_clear: bool = True  # False for what may as well be a signature or a logo.
    quarter_turns: int = 0  # Clockwise, of the picture that is read.

    def share_within(self, boxes: Sequence[Box], margin: float) -> float:
        corners = np.array(boxes).reshape(-1, 1, 4)
        after, before = corners[..., :2] - margin, corners[..., 2:] + margin
        return float(((self.points >= after) & (self.points <= before)).all(2).any(0).mean())


def em_of(scan: Scan) -> float:
    """The height of the page's letters, or what it would be in ordinary print."""
    return scan.survey.em or 2.5 * scan.ink.cell


def islands(scan: Scan, covered: Sequence[Box], tables: Sequence[Box]) -> list[Gap]:
    """The largest first. The ink in each of `tables` is one island, however wide its gutters."""
    ink, em = scan.ink, em_of(scan)
    marks = ink.marks() & ~ink.within(covered, round(0.4 * em / ink.cell))
    marks &= neighbours(marks) >= 3
    groups, found = [], []
    for table in tables[:MAX_READ]:
        inside = ink.within([table], 2)
        groups += ink.islands(marks & inside, max(marks.shape))
        marks &= ~inside
    for cells in groups + ink.islands(marks, max(round(2 * em / ink.cell), 1)):
        (left, top), (right, bottom) = cells.min(0).tolist(), (cells.max(0) + ink.cell).tolist()
        # Anything thinner is the edge of a line whose box is a little off.
        short, long = sorted((right - left, bottom - top))
        is_word = short > max(0.45 * em, ink.cell) and long >= _LEAST_LENGTH * em + ink.cell
        if is_word and len(cells) * ink.cell**2 >= _LEAST_TEXT * em**2:
            pad = int(0.4 * em)
            right, bottom = min(right + pad, ink.size[0]), min(bottom + pad, ink.size[1])
            box = Box(max(left - pad, 0), max(top - pad, 0), right, bottom)
            found.append((len(cells), Gap(box, cells[:: 1 + len(cells) // _POINTS])))
    return [gap for _, gap in sorted(found, key=lambda item: -item[0])[:_MAX_LOOKED_AT]]


def sort_out(
    image: Image.Image, scan: Scan, covered: Sequence[Box], found: list[Gap]
) -> Iterator[tuple[Gap, tuple[Box, Image.Image] | None]]:
    """Text and figures, without dirt. The first few texts get a picture, and its place."""
    ink, em = scan.ink, em_of(scan)
    dark, middle = dark_marks(ink) & ~ink.within(covered, 2), inner(ink)
    # What was read is painted over, so that it is not read twice.
    rest = image.copy()
    paper = tuple(map(int, ImageStat.Stat(image.reduce(4)).median))
    for box in covered:
        rest.paste(paper, box)
    pictures = 0
    for gap in found:
        part = rest.crop(gap.box)
        seen = survey(part.convert("L"))
        if seen.is_mirrored:  # It shows through from the back.
            continue
        clear = seen.letters >= 3 or seen.writing >= _SOME_WORDS
        # Near the edges, a scan has all kinds of dirt.
        if clear or seen.has_letters or (seen.writing and middle[ink.cells(gap.box)].all()):
            pictures += 1
            gap = gap._replace(is_clear=clear, quarter_turns=seen.turns)
            yield gap, _on_paper(part, gap, paper, em) if pictures <= MAX_READ else None
        elif (dark & ink.within([gap.box])).sum() * ink.cell**2 >= _LEAST_FIGURE * em**2:
            yield gap._replace(is_text=False), None


def _on_paper(
    part: Image.Image, gap: Gap, paper: tuple[int, ...], em: float
) -> tuple[Box, Image.Image]:
    """Models misread a thin strip, and a word that fills their view."""
    longer = max(*part.size, int(_LEAST_SHEET * em))
    size = (longer // 2, longer) if gap.quarter_turns % 2 else (longer, longer // 2)
    width, height = (max(a, b) + 2 * int(em) for a, b in zip(size, part.size, strict=True))
    left, top = (width - part.width) // 2, (height - part.height) // 2
    sheet = Image.new("RGB", (width, height), paper)
    sheet.paste(part, (left, top))
    place = Box(0, 0, width, height).moved(gap.box.left - left, gap.box.top - top)
    return place, turned(sheet, gap.quarter_turns)
