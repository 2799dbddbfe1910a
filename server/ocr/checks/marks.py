"""What the picture shows badly or not at all: ticks, links, strikes and notes."""

import html
import re
from collections.abc import Iterator
from itertools import groupby
from urllib.parse import quote

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.documents.layer import Contents
from galley.server.ocr.checks.edits import URL_SIGNS, WALLS, Edits
from galley.server.ocr.checks.matching import Match
from galley.server.ocr.checks.places import inside, same_row
from galley.server.ocr.checks.transcript import key, source
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.parsers.escaping import literal

_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_GLYPH = r"(?:[☐☑☒✓✔✗✘□■▢◻◼○●◯◉⊠]|\\?\[[ xX]?\\?\])"
_TICK_BEFORE = re.compile(rf"(?:^ *(?:[-*+] )?)?(?:{_GLYPH} *)*\Z", re.MULTILINE)
_TICK_AFTER = re.compile(rf"(?: *{_GLYPH})*")
# In ems.
_MAX_TO_LABEL = 6


def ticks(match: Match, contents: Contents, edits: Edits, added: list[Block]) -> Iterator[Finding]:
    """The state of each box of a form, beside its label. One with no label goes to `added`."""
    labels: set[int] = set()
    for box, is_ticked in contents.ticks:
        glyph = "☑" if is_ticked else "☐"
        label = _label(match, box, labels)
        if label is None:
            added += [Block("text", box, glyph)] if is_ticked else []
            if is_ticked:
                yield Finding("doubt", "tick", "A ticked box has no label beside it.", box)
            continue
        place, block = match.found[label], match.block_of(label)
        text = source(match.text.blocks[block])
        if match.words[label].box.left >= box.left:
            labels.add(label)
            end = match.text.start_of(place.start)
            end -= text[end - 1 : end] in ("(", '"', "“", "$")
            start = _TICK_BEFORE.search(text, max(end - 40, 0), end).start()  # type: ignore[union-attr]
            is_item = text[start - 1 : start] in ("", "\n")
            mark = f"- [{'x' if is_ticked else ' '}] " if is_item else f"{glyph} "
        else:
            start = edits.word_end(block, match.text.end_of(place.stop))
            end = _TICK_AFTER.match(text, start).end()  # type: ignore[union-attr]
            mark = f" {glyph}"
        if text[start:end] != mark:
            edits.mark_up(block, start, end, mark)
            message = f"The form has this box {'ticked' if is_ticked else 'empty'}."
            yield Finding("mended", "tick", message, box)


def _label(match: Match, box: Box, taken: set[int]) -> int | None:
    """The word that follows the box closely, or else the nearest before it in its row."""
    words = match.words
    row = [at for at in match.found if same_row(words[at].box, box) and _is_prose(match, at)]
    right = [at for at in row if words[at].box.left >= box.left and at not in taken]
    left = [at for at in row if words[at].box.left < box.left]
    gaps = [((words[at].box.left - box.right) / words[at].size, at) for at in right]
    gaps = [(gap, at) for gap, at in gaps if gap < _MAX_TO_LABEL]
    if gaps and min(gaps)[0] < 1.5:
        return min(gaps)[1]
    gaps += [((box.left - words[at].box.right) / words[at].size, at) for at in left]
    return min(gaps)[1] if gaps else None


def _is_prose(match: Match, word: int) -> bool:
    place, block = match.found[word], match.block_of(word)
    offset = match.text.start_of(place.start)
    is_styled = any(offset in span for span in match.text.styled[block])
    is_whole = place.stop <= match.text.bounds[block + 1]
    return is_whole and not is_styled and place.start not in match.text.in_math


def strikes(match: Match, contents: Contents, edits: Edits) -> Iterator[Finding]:
    struck = [at for at in match.found if match.words[at].box in contents.struck]
    for block, start, end, box in _spans(match, struck):
        start, end = edits.word_start(block, start), edits.word_end(block, end)
        edits.mark_up(block, start, start, "~~", "<del>")
        edits.mark_up(block, end, end, "~~", "</del>")
        yield Finding("mended", "strike", "These words are struck out.", box)


def links(match: Match, contents: Contents, edits: Edits) -> Iterator[Finding]:
    linked: set[int] = set()
    for target, group in groupby(contents.links, lambda link: link[1]):
        boxes = [box for box, _ in group]
        if not _SAFE_LINK.match(target):
            continue
        words = [
            at
            for at in match.found.keys() - linked
            if any(inside(match.words[at].box, box) for box in boxes)
        ]
        linked.update(words)
        label = key("".join(match.words[at].text for at in sorted(words)))
        if key(re.sub(r"(?i)^\w+:(//)?(www\.)?", "", target)) in label:  # It is printed.
            continue
        url = quote(target, safe=URL_SIGNS)
        for block, start, end, box in _spans(match, words):
            edits.mark_up(block, start, start, "[", f'<a href="{html.escape(url)}">')
            edits.mark_up(block, end, end, f"]({url})", "</a>")
            yield Finding("mended", "link", "The link's target was taken from the file.", box)


def _spans(match: Match, words: list[int]) -> list[tuple[int, int, int, Box]]:
    """Joins words that the model wrote in a row, with no markup or bracket between them."""
    spans: list[tuple[int, int, int, Box]] = []
    text, stop = match.text, -1
    for word in sorted(words, key=lambda word: match.found[word].start):
        place, block, box = match.found[word], match.block_of(word), match.words[word].box
        if not _is_prose(match, word):
            continue
        start, end = text.start_of(place.start), text.end_of(place.stop)
        if re.search(rf"[{WALLS}\[\]]", text.masks[block][start:end]):
            continue
        follows = stop == place.start and spans[-1][0] == block
        if follows and not re.search(rf"[{WALLS}\[\]]|\n\n", text.between(place.start)):
            _, start, _, before = spans.pop()
            box = Box.around([before, box]) or box
        spans.append((block, start, end, box))
        stop = place.stop
    return spans


def notes(match: Match, contents: Contents, added: list[Block]) -> Iterator[Finding]:
    """Those that the model has not read. A note may quote the page, so only new text counts."""
    text = match.text
    extra = (token for block in range(len(text.blocks)) for token in match.extra(block))
    read = b"".join(text.letters[token.start : token.stop] for token in extra)
    for box, note in contents.notes:
        if not key(note) or key(note) not in read:
            added.append(Block("aside_text", box, f"> {literal(f'Note: {note}')}"))
            yield Finding("mended", "note", "A note was taken from the file.", box)
