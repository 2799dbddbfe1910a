"""Changes to the text of blocks, which stay safe to render."""

import html
import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote

from galley.server.ocr.checks.transcript import CELL, ESCAPE, MARKUP, MATH, Transcript, source
from galley.server.ocr.parsers import tables
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.parsers.escaping import in_html, literal

WALLS = MARKUP + CELL + MATH
URL_SIGNS = ":/?#@!&+,;=%"  # Any other is percent-encoded.
_NEEDS_NO_ESCAPE = re.compile(r"(?:[^\W_]|[ ,.:;/%'\"()-])*")
# Noncharacters stand for links while a table is written again.
_MARK = re.compile("\ufdd2([0-9]+)\ufdd3")
_ANCHOR = re.compile(r'<a href="([^"]*)"[^<>]*>(.*?)</a>')


class _Edit(NamedTuple):
    start: int
    end: int
    markdown: str
    html: str


class Edits:
    """Offsets are those of the blocks' sources before any edit."""

    def __init__(self, text: Transcript) -> None:
        self._text = text
        self._edits: dict[int, list[_Edit]] = defaultdict(list)

    def write(self, block: int, start: int, end: int, plain: str) -> bool:
        """Puts `plain` for what is there. False if that would break the markup."""
        mask = self._text.masks[block]
        if any(wall in mask[start:end] for wall in WALLS):
            return False
        while start and mask[start - 1] == ESCAPE:
            start -= 1
        original = source(self._text.blocks[block])
        spans = [span for span in self._text.styled[block] if start in span]
        if spans and original[spans[0].start] == "`" and start > spans[0].start:
            if re.search(r"[`<\]]", plain):
                return False
            markdown = plain
        else:
            starts_line = not mask[mask.rfind("\n", 0, start) + 1 : start].strip(MARKUP + " ")
            words = plain.strip()
            is_safe = words.isalnum() or not starts_line
            escaped = inline(words) if is_safe else _inert(literal(words))
            markdown = plain.replace(words, escaped)
        self._edits[block].append(_Edit(start, end, markdown, in_html(plain)))
        return True

    def mark_up(self, block: int, start: int, end: int, markdown: str, tag: str = "") -> None:
        """Puts markup of our own for what is there. `tag` is its form in HTML."""
        self._edits[block].append(_Edit(start, end, markdown, tag or markdown))

    def word_start(self, block: int, offset: int) -> int:
        """Back over the punctuation that is attached."""
        mask = self._text.masks[block]
        while offset and _is_attached(mask[offset - 1]):
            offset -= 1
        return offset

    def word_end(self, block: int, offset: int) -> int:
        mask = self._text.masks[block]
        while offset < len(mask) and _is_attached(mask[offset]):
            offset += 1
        return offset

    def applied(self) -> list[Block]:
        blocks = list(self._text.blocks)
        for at, edits in self._edits.items():
            blocks[at] = _edited(blocks[at], sorted(edits, key=lambda edit: edit[:2]))
        return blocks


def inline(plain: str) -> str:
    """Plain text as Markdown, within a line."""
    return plain if _NEEDS_NO_ESCAPE.fullmatch(plain) else _inert(literal(plain, "inline"))


def _inert(markdown: str) -> str:
    """The text around it may have opened a bracket."""
    return markdown.replace("](", "]&#40;")


def _is_attached(character: str) -> bool:
    return not (character.isspace() or character.isalnum() or character in WALLS)


def _edited(block: Block, edits: list[_Edit]) -> Block:
    original = source(block)
    if not block.html:
        content = _spliced(original, edits, [edit.markdown for edit in edits])
        return replace(block, content=content if block.kind == "code" else _no_images(content))
    tagged = _spliced(original, edits, [edit.html for edit in edits])
    markups: list[str] = []

    def keep(markdown: str) -> str:
        markups.append(markdown)
        return f"\ufdd2{len(markups) - 1}\ufdd3"

    def keep_link(link: re.Match[str]) -> str:
        target = quote(html.unescape(link[1]), safe=URL_SIGNS)
        return keep("[") + link[2] + keep(f"]({target})")

    # The other form is written again from the cells.
    cells = _ANCHOR.sub(keep_link, tagged.replace("\ufdd2", ""))
    piped = tables.block(tables.from_html(cells), block.box, "markdown", inline).markdown
    piped = _no_images(_MARK.sub(lambda mark: markups[int(mark[1])], piped))
    content = tagged if block.content == block.html else piped
    return replace(block, content=content, html=tagged, markdown=piped)


def _spliced(original: str, edits: list[_Edit], texts: list[str]) -> str:
    parts, done = [], 0
    for edit, text in zip(edits, texts, strict=True):
        parts += [original[done : edit.start], text]
        done = max(done, edit.end)
    return "".join([*parts, original[done:]])


def _no_images(markdown: str) -> str:
    """An exclamation mark before a link would make it one."""
    return re.sub(r"\\.|!(?=\[)", lambda found: found[0].rjust(2, "\\"), markdown)
