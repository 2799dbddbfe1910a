"""What is read from a page's layer. Boxes are in the pixels of the drawn page."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from galley.server.documents.geometry import Box
from galley.server.documents.layer.rules import Rules

# Scripts that put no space between words. Each of their characters counts as one.
UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
# The font of a form's values, which the file holds as Unicode.
FORM = -1
FORMATTED = -2  # The same, for a value that the form shows otherwise, as `$1,200.00` for `1200`.


class Word(NamedTuple):
    text: str
    box: Box
    line: int  # Shared by words that follow each other closely. A table's cell is a line.
    font: int
    size: float  # Of an em.
    spaced: bool = True  # Whether a space stands before it.
    upright: bool = True
    drawn: bool = True  # False if it would show, were its font installed.


@dataclass
class Contents:
    """Only what a reader sees."""

    words: list[Word] = field(default_factory=list)
    # Fonts whose glyphs have the heights of the letters that they claim to be.
    sound_fonts: set[int] = field(default_factory=lambda: {FORM, FORMATTED})
    garbled: list[Box] = field(default_factory=list)  # Words that show, but whose text is unknown.
    signs: list[Box] = field(default_factory=list)  # The same, of one glyph or two, like bullets.
    undrawn: list[Box] = field(default_factory=list)  # Words with no font, and no sure text.
    rules: Rules | None = None
    struck: set[Box] = field(default_factory=set)  # Words with a line through them.
    # The x and y of detail other than text and rules: pictures, or writing drawn as shapes.
    artwork: list[tuple[int, int]] = field(default_factory=list)
    ticks: list[tuple[Box, bool]] = field(default_factory=list)
    links: list[tuple[Box, str]] = field(default_factory=list)
    notes: list[tuple[Box, str]] = field(default_factory=list)
    bookmarks: list[tuple[str, int]] = field(default_factory=list)  # Title, and depth from 0.


@dataclass(frozen=True)
class Layer:
    text: str  # What a reader sees, in the file's order, with line breaks.
    hidden: str  # Text that does not show, such as a scanner's. It must never reach a reply.
    # As bytes, so that passing it between workers costs the event loop nothing.
    packed: bytes = field(repr=False)

    @classmethod
    def of(cls, contents: Contents, hidden: str) -> "Layer":
        return cls(spelled(contents.words, "\n"), hidden, pickle.dumps(contents))

    def contents(self) -> Contents:
        contents: Contents = pickle.loads(self.packed)
        return contents

    @property
    def words(self) -> list[Word]:
        return self.contents().words


def spelled(words: Iterable[Word], line_break: str = " ") -> str:
    parts: list[str] = []
    last = None
    for word in words:
        if last and (word.spaced or word.line != last.line):
            is_below = word.line != last.line and abs(word.box.top - last.box.top) > word.size / 2
            parts.append(line_break if is_below else " ")
        parts.append(word.text)
        last = word
    return "".join(parts)
