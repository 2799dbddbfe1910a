"""Holds a scan's blocks against its ink, and fits in what is read from the ink that they missed."""

import re
from dataclasses import replace
from difflib import SequenceMatcher

from galley.server.documents import jobs
from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.pixels.gaps import Gap
from galley.server.documents.pixels.page import Scan, dark_marks
from galley.server.ocr.parsers.blocks import Block

# The votes of a few lines of text.
_SOME_LINES = 6
# The smallest print has a third of a cell of ink for each letter.
_MOST_LETTERS_A_CELL = 10
_LEAST_LETTERS = 8
_COMPARED = 400
_RECEIPT = 45  # The widest, in letter heights.
_NOT_LETTERS = re.compile(r"<[^<>]*>|\\[a-z]+|[\W_]")

Gaps = list[tuple[Gap, jobs.Part | None]]


def inspect(page: jobs.PageRef, scan: Scan, blocks: list[Block]) -> tuple[list[Finding], Gaps]:
    """A job for a worker."""
    kept = [block for block in blocks if not _is_empty_table(block)]
    gaps: Gaps = []
    findings = _invented(scan, kept)
    # Some models give no boxes.
    if all(block.box for block in kept):
        findings.append(Finding("checked", "ink", "The blocks were held against the page's ink."))
        tables = [block.box for block in blocks if block.box and _is_empty_table(block)]
        covered = [block.box for block in kept if block.box]
        gaps = jobs.unread(page, scan, covered, tables)
    letters = sum(len(_letters(block)) for block in kept)
    if letters < scan.survey.letters >= _SOME_LINES and not any(gap.is_text for gap, _ in gaps):
        message = "The page has writing, but the model gave hardly any text."
        findings.append(Finding("doubt", "unread_ink", message))
    return findings, gaps


def fill(
    blocks: list[Block], gap: Gap, read: list[Block], em: float
) -> tuple[list[Block], Finding]:
    """The page's blocks with those that were `read` from the gap. A job for a worker."""
    pictured = read and all(block.kind == "image" for block in read)
    if not gap.is_text or (pictured and not gap.is_clear):
        if any(_contains(gap.box, block.box) for block in blocks):
            return blocks, Finding("checked", "ink", "Marks around the text are no text.", gap.box)
        message = "Marks that the model passed over were kept as a figure."
        figure = [Block("image", gap.box)]
        return _inserted(blocks, gap.box, figure), Finding("mended", "unread_ink", message, gap.box)
    read = [replace(b, box=_clipped(b.box or gap.box, gap.box)) for b in read if _letters(b)]
    new = [block for block in read if not _is_known(block, blocks, em)]
    if any(block.kind == "table" for block in new):
        blocks = [b for b in blocks if not (_is_empty_table(b) and _contains(gap.box, b.box))]
    blocks = _inserted(blocks, gap.box, new)
    if gap.share_within([block.box or gap.box for block in read], em / 2) < 0.85:
        return blocks, Finding("doubt", "unread_ink", "Some writing was not read.", gap.box)
    if new:
        message = "Writing that the model passed over was read by itself."
        return blocks, Finding("mended", "unread_ink", message, gap.box)
    return blocks, Finding("checked", "ink", "Writing outside the boxes is in the text.", gap.box)


def placed(blocks: list[Block], part: Box, page: Box, quarter_turns: int = 0) -> list[Block]:
    """Blocks that were read from `part`, turned so, as blocks of the page."""
    if part == page and not quarter_turns:
        return blocks
    size = (part.height, part.width) if quarter_turns % 2 else (part.width, part.height)
    margin, moved = min(page.width, page.height) // 5, []
    for block in blocks:
        box = block.box.turned_back(quarter_turns, size).moved(*part[:2]) if block.box else part
        box = _clipped(box, page)
        # The first line of a part is no header.
        stray = {"header": box.top > margin, "footer": box.bottom < page.bottom - margin}
        moved.append(replace(block, kind="text" if stray.get(block.kind) else block.kind, box=box))
    return moved


def in_lines(blocks: list[Block], size: Size, em: float) -> list[Block]:
    """A receipt, line by line. Models take its items and its prices for two columns."""
    width, height = size
    boxed = [(block.box, block) for block in blocks if block.box]
    if height < 2 * width or width > _RECEIPT * em or len(boxed) < len(blocks):
        return blocks
    rows: list[list[tuple[Box, Block]]] = []
    for box, block in sorted(boxed, key=lambda item: item[0].top):
        if not rows or box.top + box.height / 2 > rows[-1][0][0].bottom:
            rows.append([])
        rows[-1].append((box, block))
    shared = [item for row in rows if len(row) > 1 for item in row]
    if not shared or any(box.height > 2 * em or block.kind != "text" for box, block in shared):
        return blocks
    lines = []
    for row in rows:
        boxes, parts = zip(*sorted(row, key=lambda item: item[0].left), strict=True)
        content = " ".join(part.content for part in parts)
        lines.append(replace(parts[0], box=Box.around(boxes), content=content))
    return lines


def _invented(scan: Scan, blocks: list[Block]) -> list[Finding]:
    ink, message = scan.ink, "The model wrote text where the page has no ink for it."
    # Marks too faint and blurred for a single letter to be made out are not words.
    legible = scan.survey.has_letters or scan.survey.em or dark_marks(ink).any()
    inked = ink.strokes() & bool(legible)
    return [
        Finding("doubt", "invented_text", message, block.box)
        for block in blocks
        if len(_letters(block)) - _LEAST_LETTERS
        >= _MOST_LETTERS_A_CELL * inked[ink.cells(block.box or Box(0, 0, *ink.size), 2)].sum()
    ]


def _is_known(block: Block, blocks: list[Block], em: float) -> bool:
    """Whether the model read this after all, in a block whose box is too small or a little off.

    The same words as a whole block elsewhere are not known: the page truly repeats them.
    """
    text, box = _letters(block)[:_COMPARED], block.box
    assert box is not None
    for other in blocks:
        whole = _letters(other)
        near = other.box is not None and _distance(box, other.box) < em
        if len(text) < 12 and not near:  # So short a text is in any paragraph.
            continue
        longer = len(whole) > 1.2 * len(_letters(block))
        if (longer or (other.box and _distance(box, other.box) < 0)) and _has(whole, text):
            return True
    return False


def _has(whole: str, text: str) -> bool:
    """But for a misread letter here and there. Its figures must be the same."""
    runs = SequenceMatcher(None, whole, text, autojunk=False).get_matching_blocks()
    same = "".join(text[at : at + size] for _, at, size in runs if size >= min(len(text), 6))
    return len(same) >= 0.85 * len(text) and re.findall(r"\d", same) == re.findall(r"\d", text)


def _inserted(blocks: list[Block], box: Box, new: list[Block]) -> list[Block]:
    """After the nearest block above, in the same column if there is one."""
    above = [
        (other.left < box.right and box.left < other.right, other.top, at)
        for at, block in enumerate(blocks, 1)
        if (other := block.box) and other.top <= box.top
    ]
    at = max(above)[2] if above else 0
    return [*blocks[:at], *new, *blocks[at:]]


def _is_empty_table(block: Block) -> bool:
    return block.kind == "table" and not _letters(block)


def _letters(block: Block) -> str:
    return _NOT_LETTERS.sub("", block.content).casefold()


def _clipped(box: Box, bounds: Box) -> Box:
    limits = zip(box, bounds[:2] * 2, bounds[2:] * 2, strict=True)
    return Box(*(min(max(at, low), high) for at, low, high in limits))


def _distance(one: Box, other: Box) -> int:
    """Negative if they overlap."""
    across = max(one.left - other.right, other.left - one.right)
    return max(across, one.top - other.bottom, other.top - one.bottom)


def _contains(outer: Box, inner: Box | None) -> bool:
    """The middle of `inner`."""
    if inner is None:
        return False
    x, y = (inner.left + inner.right) // 2, (inner.top + inner.bottom) // 2
    return outer.left <= x <= outer.right and outer.top <= y <= outer.bottom
