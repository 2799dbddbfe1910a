"""Guesses a page's blocks from its words. A wrong guess costs a step of decoding, and no more."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer.contents import Word, spelled

Kind = Literal["text", "heading", "item", "caption", "header", "footer", "table"]

BULLET = re.compile(r"[·•◦▪‣■●○□➢►*–-](?: |$)")
_NUMBER = re.compile(r"(?:[(\[]?(?:\d{1,3}|[a-z]|[ivx]{2,4})[)\]]|(?:\d{1,2}|[a-z])\.)(?: |$)")
_SECTION = re.compile(r"(?:\d{1,2}|[A-Z]|[IVX]{2,4})(?:\.\d{1,2})*\.?(?: |$)")
_CAPTION = re.compile(r"(?:fig\.|figure|table) ?[\dIVX]", re.IGNORECASE)
_LOOSE_MARK = re.compile(r" (?=[,:;])|(?<=\$) (?=[\d(])")
_TITLE = re.compile(r"[\d. ]*[^\W\d]")
_STOPS = (*".:;?!", '."', ".”", ".)")


@dataclass
class Block:
    """One line or more."""

    words: list[Word]
    box: Box
    size: float  # Of an em.
    lines: int = 1
    kind: Kind = "text"
    rows: list[list[str]] = field(default_factory=list)

    @property
    def text(self) -> str:
        return _LOOSE_MARK.sub("", spelled(self.words))

    def add(self, other: "Block") -> None:
        self.words += other.words
        self.box = around([self.box, other.box])


def around(boxes: Sequence[Box]) -> Box:
    return Box.around(boxes) or Box(0, 0, 0, 0)


def paragraphs(words: Sequence[Word]) -> list[Block]:
    """In the file's order. Each cell of a table is one."""
    lines = list(_lines(words))
    pitches = [pitch for pair in pairwise(lines) if 0.8 < (pitch := _pitch(*pair)) < 2.6]
    usual = max(sorted(pitches)[len(pitches) // 3], 1.2) if len(pitches) > 8 else 1.25
    blocks: list[Block] = []
    for at, line in enumerate(lines):
        if at and _continues(blocks[-1], lines[at - 1], line, usual):
            blocks[-1].add(line)
            blocks[-1].lines += 1
        else:
            blocks.append(Block([*line.words], line.box, line.size))
    return blocks


def labelled(blocks: list[Block], size: Size) -> list[Block]:
    """Sets the kind of each block of text, and moves headers and footers to the ends."""
    words = [word for block in blocks for word in block.words]
    body = statistics.mode((word.font, round(word.size)) for word in words) if words else (0, 0)
    for block in blocks:
        if block.kind == "text":
            block.kind = _kind(block, size[1], *body)
    return sorted(blocks, key=lambda block: (block.kind == "footer") - (block.kind == "header"))


def _lines(words: Sequence[Word]) -> Iterator[Block]:
    above = line = None
    for _, group in groupby(words, lambda word: word.line):
        own = list(group)
        em = max(statistics.median_high(word.size for word in own), 1)
        part = Block(own, around([word.box for word in own]), em)
        if line and _goes_on(above, line, part):
            line.add(part)
            continue
        if line:
            yield line
        above, line = line, part
    if line:
        yield line


def _goes_on(above: Block | None, line: Block, part: Block) -> bool:
    """Whether the gap between them follows a list's marker, or is a wide space in a sentence."""
    gap = (part.box.left - line.box.right) / part.size
    if abs(_pitch(line, part)) > 0.5 or gap < 0:
        return False
    if above and len(above.words) > 4 and gap < 3 and 0.8 < _pitch(above, part) < 1.5:
        return above.box.left < line.box.right and part.box.left < above.box.right
    if len(line.words) > 1:
        return gap < 1.6 and len(line.words) + len(part.words) > 6 and part.words[0].text.isalpha()
    first = line.words[0].text
    marks = _NUMBER.match(first) or _SECTION.match(first) or BULLET.match(first)
    return first == "$" or bool(marks and gap < 4 and part.words[0].text[0].isalpha())


def _pitch(before: Block, line: Block) -> float:
    return (line.words[-1].box.bottom - before.words[0].box.bottom) / line.size


def _continues(block: Block, before: Block, line: Block, usual_pitch: float) -> bool:
    em, pitch, first = line.size, _pitch(before, line), line.words[0]
    overlaps = line.box.left < block.box.right and block.box.left < line.box.right
    if not overlaps or not 0.5 < pitch < 2.6 or abs(before.size - em) > 0.12 * em:
        return False
    stopped = before.words[-1].text.endswith(_STOPS)
    if BULLET.match(first.text) or (_NUMBER.match(first.text) and (stopped or _is_item(block))):
        return False
    if block.lines > 1:
        usual_pitch = (block.box.height / em - 1) / (block.lines - 1)
    if first.text[0].islower() and not before.words[-1].text.endswith("."):
        return pitch < 1.6 * usual_pitch
    if pitch > 1.15 * usual_pitch:
        return False
    if {word.font for word in before.words}.isdisjoint(word.font for word in line.words):
        return False
    indent, room = line.box.left - before.box.left, line.box.right - before.box.right
    centred = abs(indent + room) < em < abs(indent)
    slack = 2 * em if stopped else max(2 * em, block.box.width / 3)
    if not centred and max(room, block.box.right - before.box.right) > first.box.width + slack:
        return False
    return not (stopped and block.lines > 1 and abs(indent) > 0.6 * em)


def _is_item(block: Block) -> bool:
    return bool(BULLET.match(block.words[0].text) or _NUMBER.match(block.words[0].text))


def _kind(block: Block, height: int, body_font: int, body_size: int) -> Kind:
    text, larger = block.text, block.size > 1.15 * body_size
    if block.lines <= 2 and block.box.top > 0.91 * height:
        return "footer"
    if block.lines == 1 and block.box.bottom < 0.085 * height and not larger:
        return "header"
    if _CAPTION.match(text):
        return "caption"
    stands_out = larger or all(word.font != body_font for word in block.words)
    short = (
        block.lines <= 2 + larger and len(block.words) < 14 and not text.endswith((".", ",", ":"))
    )
    if stands_out and short and block.size > 0.92 * body_size and _TITLE.match(text):
        return "heading"
    return "item" if _is_item(block) else "text"
