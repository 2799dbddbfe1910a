"""From characters to the words that a reader sees."""

import re
import unicodedata
from itertools import pairwise

import numpy as np

from galley.server.documents.geometry import Box
from galley.server.documents.layer.canvas import Flags, Ints
from galley.server.documents.layer.characters import Characters
from galley.server.documents.layer.contents import UNSPACED, Contents, Word
from galley.server.documents.layer.fonts import judge
from galley.server.documents.layer.visibility import Sight, extents

# PDFium puts this for a hyphen that ends a line, and no space after it.
_BREAK = "\x02"
_WORD = re.compile(rf"[{UNSPACED}](?<!\s)|[^\s{UNSPACED}{_BREAK}]+{_BREAK}?|{_BREAK}")
_UNKNOWN = re.compile(
    "[\x00\x01\x03-\x1f\x7f-\x9f\ue000-\uf8ff\ufdd0-\ufdef\ufffd-\uffff\U000f0000-\U0010ffff]"
)
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNSEEN = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"))


def split(characters: Characters, apart: Flags | None = None) -> Ints:
    """The start and the end of each word. A footnote's mark is one, as is what is `apart`."""
    starts, ends = np.zeros((2, len(characters.text) + 1), bool)
    spans = np.array([found.span() for found in _WORD.finditer(characters.text)], int)
    if not len(spans):
        return spans.reshape(0, 2)
    starts[spans[:, 0]] = ends[spans[:, 1]] = True
    sizes, boxes = characters.sizes, characters.boxes
    steps = boxes[1:, 0] - boxes[:-1, 0]
    jumps = (boxes[1:, 0] - boxes[:-1, 2] > 1.2 * sizes[1:]) | (steps < -sizes[1:])
    jumps &= characters.upright[1:] & (characters.codes[1:] < 0x590)  # Hebrew runs leftwards.
    # Small capitals change size too, but between letters.
    letters = (characters.codes | 32 >= ord("a")) & (characters.codes | 32 <= ord("z"))
    resized = (abs(sizes[1:] - sizes[:-1]) > 0.15 * sizes[1:]) & ~(letters[1:] & letters[:-1])
    if apart is not None:
        jumps |= apart[1:] != apart[:-1]
    inside = np.cumsum(starts.astype(int) - ends)[1:-1] > 0
    cuts = np.flatnonzero(inside & (jumps | resized)) + 1
    ends[cuts[~starts[cuts]]] = True
    starts[cuts] = True
    return np.column_stack([np.flatnonzero(starts), np.flatnonzero(ends)])


def gather(characters: Characters, sight: Sight) -> tuple[Contents, str]:
    """The visible words, and the text of the others. A word that is partly covered is hidden."""
    contents, hidden = Contents(), list[str]()
    if not characters.painted.any():
        return contents, " ".join(_cleaned(characters.text).replace(_BREAK, "").split())
    fonts = judge(characters, sight.seen)
    spans = split(characters, fonts.symbols)
    if not len(spans):
        return contents, ""
    firsts = spans[:, 0]
    unknown = set(firsts[_any(fonts.garbled | fonts.symbols, spans)].tolist())
    untested = set(firsts[_any(sight.untested, spans)].tolist())
    shows = sight.seen | sight.fontless
    # Punctuation is too thin to be judged alone.
    matters = np.char.isalnum(characters.codes.astype("<u4").view("<U1"))
    visible = _any(shows, spans) & ~_any(matters & ~shows, spans)
    contents.sound_fonts |= fonts.sound | set(characters.fonts[sight.fontless].tolist())
    boxes, sizes = extents(characters.boxes, spans), characters.sizes[firsts]
    upright, baselines = characters.upright[firsts], characters.baselines(firsts.tolist())
    boxes[upright, 1] = (baselines - 0.8 * sizes)[upright]
    boxes[upright, 3] = (baselines + 0.2 * sizes)[upright]
    height, width = sight.bare.shape
    corners = boxes.round().clip(0, [width, height] * 2).astype(int)
    drawn = ~_any(sight.fontless, spans)
    columns = (spans, visible, corners, characters.fonts[firsts], sizes, upright, drawn)
    piled = set(firsts[_any(sight.piled, spans)].tolist())
    places: set[tuple[str, int, int]] = set()
    before: Word | None = None
    line = end = 0
    for (start, stop), is_visible, sides, font, size, is_upright, is_drawn in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        text, box = _cleaned(characters.text[start:stop]), Box(*sides)
        gap, end = characters.text[end:start], stop
        if not is_visible:
            contents.undrawn += [box] if start in untested and box.width and box.height else []
            hidden.append(text.replace(_BREAK, ""))
        elif not is_drawn and _UNKNOWN.search(text):
            contents.undrawn.append(box)
        elif start in unknown or _UNKNOWN.search(text):
            (contents.garbled if box.width > 1.2 * box.height else contents.signs).append(box)
        elif text and not (start in piled and _is_double(text, box, places)):
            spaced = (
                bool(gap)
                or not before
                or size != before.size
                or box.left - before.box.right > size / 4
            )
            word = Word(text, box, line, font, size, spaced, is_upright, is_drawn)
            if before and not _follows(before, word, gap):
                word = word._replace(line=(line := line + 1))
            _append(contents.words, word)
            before = word
    for at, word in enumerate(contents.words):
        if _BREAK in word.text:
            contents.words[at] = word._replace(text=word.text.replace(_BREAK, "-"))
    contents.ticks += [
        (word.box._replace(right=word.box.left + round(word.size)), word.text[0] != "☐")
        for word, label in pairwise(contents.words)
        if word.text[0] in "☐☑☒" and (len(word.text) > 1 or word.line == label.line)
    ]
    # Glyphs that each have a line to themselves are bullets.
    if len({box.top for box in contents.undrawn if box.width < 1.2 * box.height}) == len(
        contents.undrawn
    ):
        contents.undrawn = []
    return contents, " ".join(hidden)


def _any(flags: Flags, spans: Ints) -> Flags:
    counts = np.concatenate([[0], np.cumsum(flags)])
    found: Flags = counts[spans[:, 1]] > counts[spans[:, 0]]
    return found


def _cleaned(text: str) -> str:
    if text.isascii():
        return text
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return unicodedata.normalize("NFC", text.translate(_UNSEEN).replace("\xad", "-"))


def _is_double(text: str, box: Box, places: set[tuple[str, int, int]]) -> bool:
    """Bold and shadows are often made by drawing a word twice."""
    x, y = box.left // 3, box.top // 3
    if (text, x, y) in places:
        return True
    places.update([(text, x + right, y + down) for right in (-1, 0, 1) for down in (-1, 0, 1)])
    return False


def _follows(before: Word, word: Word, gap: str) -> bool:
    if not (before.upright and word.upright):
        return before.upright == word.upright and "\n" not in gap
    size = max(before.size, word.size)
    space = max(word.box.left - before.box.right, before.box.left - word.box.right)
    return abs(word.box.bottom - before.box.bottom) < 0.6 * size and space < size


def _append(words: list[Word], word: Word) -> None:
    """Joins the halves of a word that a line's end has broken."""
    last = words[-1] if words else word
    wraps = 0 < word.box.top - last.box.top < 3 * word.size and word.box.right < last.box.right
    ending = last.text[-1]
    if wraps and ending in f"{_BREAK}-–" and last.text[-2:-1].isalnum() and word.text[0].isalnum():
        in_word = ending != "–" and last.text[-2].isalpha() and word.text[0].islower()
        is_soft = in_word and not re.search(r"[/@_]", last.text + word.text)
        words[-1] = last._replace(text=(last.text[:-1] if is_soft else last.text) + word.text)
    else:
        words.append(word)
