"""Words that the model left out: put back into their sentence, or grouped in regions."""

import re
from dataclasses import dataclass
from itertools import groupby

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box, Size
from galley.server.documents.layer.contents import spelled
from galley.server.ocr.checks.edits import Edits
from galley.server.ocr.checks.matching import Match, has_digit
from galley.server.ocr.checks.places import areas, around, inside, same_row
from galley.server.ocr.checks.transcript import CELL, MATH
from galley.server.ocr.checks.trust import Trust
from galley.server.ocr.parsers.blocks import Kind

# Of the page's words. Below it, the labels in figures stay part of the picture.
_FIGURE_SHARE = 0.05
_MAX_IN_FORMULA = 60  # Letters in a row that a formula may account for.
_MARGIN = 0.11
_EMPTY_CELL = re.compile(r"<t[dh][^<>]*>(?=</t[dh]>)")


@dataclass
class Region:
    box: Box
    words: list[int]  # Those that are missing.
    kind: Kind = "text"
    block: int | None = None  # The block that should have had them.


class Omissions:
    def __init__(
        self, match: Match, trust: Trust, edits: Edits, disputed: list[int], size: Size
    ) -> None:
        """`disputed` are blocks that say something else than the layer does in their place."""
        self._match, self._trust, self._edits, self._size = match, trust, edits, size
        self._words, self._blocks = match.words, match.text.blocks
        self._disputed = disputed
        self._lines: list[list[int]] = []
        self.findings: list[Finding] = []
        for before, run, after in match.gaps():
            if not self._is_formula(before, run, after):
                self._put_back(before, run, after)

    def regions(self) -> list[Region]:
        regions, loose = self._in_blocks()
        taken = [self._words[word].box for word in self._match.found]
        margins = [
            [line for line in loose if self._kind(line) == kind]
            for kind in ("header", "footer", "text")
        ]
        for lines in filter(None, margins):
            for group in areas([*map(self._box, lines)], taken, self._size):
                words = [word for at in sorted(group) for word in lines[at]]
                regions.append(Region(self._box(words), words, self._kind(lines[0])))
        return regions

    def _box(self, words: list[int]) -> Box:
        return around([self._words[word].box for word in words])

    def _is_formula(self, before: int | None, run: list[int], after: int | None) -> bool:
        """The layer has a formula's symbols in no useful order, so the model's stands."""
        text, found = self._match.text, self._match.found
        keys = [self._match.keys[word] for word in run]
        if (
            sum(map(len, keys)) > min(4 * len(run), _MAX_IN_FORMULA)
            or sum(map(has_digit, keys)) > 4
        ):
            return False
        edges = [found[before].stop if before is not None else 0]
        edges += [found[after].start] if after is not None else []
        return any(
            at - 1 in text.in_math or (at < len(text.letters) and MATH in text.between(at))
            for at in edges
        )

    def _put_back(self, before: int | None, run: list[int], after: int | None) -> None:
        words = self._words
        # With the punctuation that stands alone between and after them.
        end = after if after is not None else len(words)
        start = before + 1 if before is not None else 0
        every = [
            at for at in range(start, end) if at >= run[0] or words[at].line == words[run[0]].line
        ]
        lines = [list(line) for _, line in groupby(every, lambda at: words[at].line)]
        lines = [line for line in lines if self._says_something(line)]
        head = tail = 0
        while head < len(lines) and self._belongs(lines[head], before, after):
            head += 1
        while head + tail < len(lines) and self._belongs(lines[-1 - tail], after, None):
            tail += 1
        rest = lines[head : len(lines) - tail]
        if len(lines) == len(rest) == 1 and self._fill_cell(before, rest[0], after):
            return
        for anchor, part, is_after in (
            (before, lines[:head], True),
            (after, lines[len(lines) - tail :], False),
        ):
            if anchor is not None and part and not self._insert(anchor, part, is_after):
                rest += part
        self._lines += rest

    def _says_something(self, line: list[int]) -> bool:
        """A letter alone may be a bullet, and short words in a formula's box are part of it."""
        keys = [self._match.keys[word] for word in line]
        letters, box = b"".join(keys), self._box(line)
        formulas = (block.box for block in self._blocks if block.kind == "equation" and block.box)
        if sum(len(each) > 3 for each in keys) < 3 and any(
            inside(box, formula, box.height / 2) for formula in formulas
        ):
            return False
        is_letter = bool(letters) and all(map(self._trust.is_confirmed, line))
        return len(letters) > 1 or has_digit(letters) or is_letter

    def _belongs(self, line: list[int], anchor: int | None, other: int | None) -> bool:
        """Whether `line` goes beside `anchor`, in its block."""
        if anchor is None or (at := self._match.block_of(anchor)) in self._disputed:
            return False
        block, extent, box = self._blocks[at], self._match.extents[at], self._box(line)
        if self._words[line[0]].line == self._words[anchor].line:
            return True
        if block.kind == "table" or self._words[line[0]].upright != self._words[anchor].upright:
            return False
        is_enclosed = other is not None and self._match.block_of(other) == at
        return any(place and inside(box, place) for place in (block.box, is_enclosed and extent))

    def _insert(self, anchor: int, lines: list[list[int]], is_after: bool) -> bool:
        match, added = self._match, [word for line in lines for word in line]
        if not self._may_add(added):
            return False
        place = match.found[anchor]
        position = place.stop - 1 if is_after else place.start
        block = match.text.block_at(position)
        if position in match.text.in_math:
            return False
        # The model has the punctuation next to its own word.
        while not match.keys[added[0 if is_after else -1]]:
            added.pop(0 if is_after else -1)
        text = spelled(self._words[word] for word in added)
        if is_after:
            offset = self._edits.word_end(block, match.text.end_of(place.stop))
            text = " " * self._words[added[0]].spaced + text
        else:
            offset = self._edits.word_start(block, match.text.start_of(place.start))
            text += " " * self._words[anchor].spaced
        return self._write(block, offset, text, added)

    def _fill_cell(self, before: int | None, line: list[int], after: int | None) -> bool:
        """If the model left just one cell empty between the line's neighbours in its row."""
        match, box = self._match, self._box(line)
        if before is None or after is None or not self._may_add(line):
            return False
        block, position = match.block_of(after), match.found[after].start
        beside = any(same_row(box, self._words[word].box) for word in (before, after))
        if match.found[before].stop != position or block != match.block_of(before) or not beside:
            return False
        start, end = match.text.end_of(position), match.text.start_of(position)
        cells = list(_EMPTY_CELL.finditer(self._blocks[block].html, start, end))
        if len(cells) != 1 or match.text.between(position).count(CELL) != 2:
            return False
        return self._write(block, cells[0].end(), spelled(self._words[at] for at in line), line)

    def _may_add(self, words: list[int]) -> bool:
        return all(
            self._trust.may_add(word)
            for word in words
            if len(self._match.keys[word]) > 1 or has_digit(self._match.keys[word])
        )

    def _write(self, block: int, offset: int, text: str, words: list[int]) -> bool:
        if is_done := self._edits.write(block, offset, offset, text):
            message = "Words that the model left out were put in from the file's own text."
            self.findings.append(Finding("mended", "missing_text", message, self._box(words)))
        return is_done

    def _in_blocks(self) -> tuple[list[Region], list[list[int]]]:
        """The regions of tables, figures and disputed blocks, and the lines that are in none."""
        places = {}
        for at, block in enumerate(self._blocks):
            if at in self._disputed or block.kind in ("table", "image"):
                is_read = block.kind == "table" and at not in self._disputed
                if place := (is_read and self._match.extents[at]) or block.box:
                    places[at] = place
        regions: dict[int, Region] = {}
        loose = []
        for line in self._lines:
            box = self._box(line)
            homes = [at for at, place in places.items() if inside(box, place, box.height / 2)]
            if not homes:
                loose.append(line)
                continue
            at = min(homes, key=lambda at: self._blocks[at].kind == "image")
            region = regions.setdefault(at, Region(places[at], [], self._blocks[at].kind, at))
            region.box = around([region.box, box])
            region.words += line
        labels = sum(len(region.words) for region in regions.values() if region.kind == "image")
        is_few = labels <= _FIGURE_SHARE * len(self._words)
        return [each for each in regions.values() if not (is_few and each.kind == "image")], loose

    def _kind(self, line: list[int]) -> Kind:
        box, (width, height) = self._box(line), self._size
        body = (
            extent
            for block, extent in zip(self._blocks, self._match.extents, strict=True)
            if extent and block.kind not in ("header", "footer")
        )
        if not self._words[line[0]].upright:
            return "footer" if min(box.right, width - box.left) < _MARGIN * width else "text"
        if box.bottom < _MARGIN * height and self._match.found:
            return "text" if any(other.bottom <= box.top for other in body) else "header"
        if box.top > (1 - _MARGIN) * height and self._match.found:
            return "text" if any(other.top >= box.bottom for other in body) else "footer"
        return "text"
