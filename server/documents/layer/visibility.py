"""Which characters a reader sees: those whose ink goes when the page is drawn without its text.

That one test finds text that is invisible, white on white, clipped, on a hidden layer, off the
page, or under a redaction or a picture.
"""

import ctypes
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import numpy as np
import pypdfium2.raw as pdfium_c

from galley.server.documents.layer.canvas import Canvas, Flags, Floats, Grey, Ints, differs
from galley.server.documents.layer.characters import Characters

# Text that lies on other text is drawn apart from it. What is piled deeper counts as hidden.
_MAX_DEPTH = 3
_MIN_SIZE = 3  # Pixels to the em.
_ROWS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_NO_GLYPH = 0.1  # The height of a missing glyph, at most.


@dataclass(frozen=True)
class Sight:
    bare: Grey  # The page without its text.
    seen: Flags
    fontless: Flags  # Seen if their font were installed.
    untested: Flags  # Without a font too, but it is not known whether they would be seen.
    piled: Flags  # Of an object that overlaps another.


def look(canvas: Canvas, characters: Characters, spans: Ints) -> Sight:
    """`spans` are the start and the end of each word."""
    seen = np.zeros_like(characters.painted)
    if not characters.painted.any():
        return Sight(canvas.grey, seen, seen, seen, seen)
    owners = characters.owners
    every = set(owners[characters.painted].tolist())
    bare = canvas.without(every)
    depths = _depths(canvas, characters, spans)
    piled = np.isin(owners, [*depths])
    tests = [(canvas.grey, characters.painted & ~piled)]
    for depth in range(min(max(depths.values(), default=-1) + 1, _MAX_DEPTH)):
        shown = {owner for owner in depths if depths[owner] == depth}
        tests.append((canvas.without(every - shown), np.isin(owners, [*shown])))
    # PDFium stretches a substitute font after it has measured it, so a stem may miss its box.
    boxes, sizes = characters.boxes.copy(), characters.sizes
    is_stem = ~characters.embedded & (boxes[:, 2] - boxes[:, 0] < 0.3 * sizes)
    boxes[is_stem] += sizes[is_stem, None] * [-0.1, 0, 0.1, 0]
    for picture, tested in tests:
        seen[tested] = _inked(differs(picture, bare), boxes[tested])
    legible = characters.painted & (characters.sizes >= _MIN_SIZE)
    heights = characters.boxes[:, 3] - characters.boxes[:, 1]
    widths = characters.boxes[:, 2] - characters.boxes[:, 0]
    is_blank = np.char.isspace(characters.codes.astype("<u4").view("<U1"))
    lacking = (
        legible & ~characters.embedded & ~is_blank & (np.minimum(heights, widths) <= _NO_GLYPH)
    )
    fontless, untested = _fontless(canvas, characters, lacking, every, bare)
    return Sight(bare, seen & legible, fontless, untested, piled)


def extents(boxes: Floats, spans: Ints) -> Floats:
    """The box around each span."""
    padded, cuts = np.vstack([boxes, np.zeros(4)]), spans.ravel()
    lows, highs = np.minimum.reduceat(padded[:, :2], cuts), np.maximum.reduceat(padded[:, 2:], cuts)
    return np.hstack([lows, highs])[::2]


def _inked(ink: Flags, boxes: Floats) -> Flags:
    """Whether ink crosses the middle of each box, or both its top and its bottom, as in `=`."""
    width = ink.shape[1]
    left, top, right, bottom = boxes.T
    # A pixel at the edge may be a neighbour's.
    inset = np.where(right - left >= 4, 1, 0)
    starts = (np.floor(left) + inset).clip(0, width).astype(int)[:, None]
    ends = (np.ceil(right) - inset).clip(0, width).astype(int)[:, None]
    rows = np.floor(top[:, None] + (bottom - top)[:, None] * _ROWS).astype(int)
    places = np.flatnonzero(ink)

    def crosses(which: Flags, levels: slice) -> Flags:
        offsets = rows[which, levels] * width
        following = np.append(places, ink.size)[np.searchsorted(places, offsets + starts[which])]
        hits = (following < offsets + ends[which]) & (offsets >= 0) & (offsets < ink.size)
        return np.asarray(hits.any(axis=1))

    inked: Flags = bottom - top > _NO_GLYPH
    missed = inked.copy()
    missed[inked] = ~crosses(inked, slice(2, 3))
    inked[missed] = crosses(missed, slice(2)) & crosses(missed, slice(3, 5))
    return inked


def _depths(canvas: Canvas, characters: Characters, spans: Ints) -> dict[int, int]:
    """For the objects that overlap, numbers such that no two which do have the same."""
    spans = spans[characters.painted[spans[:, 0]]]
    boxes = (extents(characters.boxes, spans) / 2 + [1, 1, 0, 0]).clip(0).astype(int)
    first_owners = characters.owners[spans[:, 0]].tolist()
    marks = np.zeros((canvas.size[1] // 2, canvas.size[0] // 2), np.int32)
    touching: dict[int, set[int]] = defaultdict(set)
    for number, (left, top, right, bottom) in enumerate(boxes.tolist()):
        patch = marks[top : max(bottom, top + 1), left : max(right, left + 1)]
        if np.count_nonzero(patch):
            for other in np.unique(patch[patch > 0] - 1).tolist():
                if first_owners[other] != first_owners[number]:
                    ours, theirs = (
                        set(characters.owners[slice(*spans[at])].tolist()) for at in (number, other)
                    )
                    for owner in ours | theirs:
                        touching[owner] |= (theirs if owner in ours else ours) - {owner}
        patch.fill(number + 1)
    depths: dict[int, int] = {}
    for owner in filter(touching.__contains__, dict.fromkeys(characters.owners.tolist())):
        taken = {depths.get(other) for other in touching[owner]}
        depths[owner] = next(depth for depth in count() if depth not in taken)
    return depths


def _fontless(
    canvas: Canvas, characters: Characters, lacking: Flags, every: set[int], bare: Grey
) -> tuple[Flags, Flags]:
    """Tests Latin letters in their place, which have the same colour, clip and cover."""
    fontless, untested = np.zeros((2, len(lacking)), bool)
    if not lacking.any():
        return fontless, untested
    cells = characters.cells(list(range(len(lacking))))
    characters.boxes[lacking] = cells[lacking]
    owners = set(characters.owners[lacking].tolist())
    for owner in owners:
        own = characters.owners == owner
        length = (cells[own, 2:].max(axis=0) - cells[own, :2].min(axis=0)).max()
        ems = min(float(length / characters.sizes[own][0]), 3 * int(own.sum()))
        if not _stand_in(ctypes.cast(owner, pdfium_c.FPDF_PAGEOBJECT), ems):
            untested |= own & lacking
    cells = cells[lacking]
    middles = cells + np.tile(cells[:, 2:] - cells[:, :2], 2) * [0.2, 0.2, -0.2, -0.2]
    fontless[lacking] = _inked(differs(canvas.without(every - owners), bare), middles)
    return fontless, untested


def _stand_in(text: pdfium_c.FPDF_PAGEOBJECT, ems: float) -> bool:
    """False if the font cannot draw those either."""
    size, left, bottom, right, top = (ctypes.c_float() for _ in range(5))
    pdfium_c.FPDFTextObj_GetFontSize(text, size)
    length = max(round(3 * ems) - 1, 2)
    pdfium_c.FPDFText_SetText(text, (ctypes.c_ushort * (length + 1))(*b"H" * length))
    places = [size.value * at / 3 for at in range(1, length)]
    pdfium_c.FPDFText_SetPositions(text, (ctypes.c_float * len(places))(*places), len(places))
    pdfium_c.FPDFPageObj_GetBounds(text, left, bottom, right, top)
    return min(right.value - left.value, top.value - bottom.value) > _NO_GLYPH
