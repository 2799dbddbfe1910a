"""Finds each of the layer's words in what the model wrote.

Long runs of words are found first and short ones last, so that a phrase which the page repeats goes
to its own place. Neither the order of the blocks nor their boxes need be right.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, pairwise

from galley.server.documents.geometry import Box
from galley.server.documents.layer import Word
from galley.server.ocr.checks.places import around, inside, same_row
from galley.server.ocr.checks.transcript import Transcript, key
from galley.server.ocr.parsers.blocks import Block

# The least letters in a run, and whether it must be in a block whose box holds it.
_RUNS = ((80, True), (80, False), (24, True), (24, False), (10, True))
_SHORT_RUNS = ((1, True), (4, False))
_MAX_TRIES = 50
_MAX_CANDIDATES = 30
_MAX_WORD = 200
_ALIKE = 0.6
_FREE = re.compile(rb"[^\0]+")


class Match:
    def __init__(self, words: list[Word], blocks: list[Block]) -> None:
        self.words = words
        self.text = Transcript(blocks)
        self.keys = [key(word.text) for word in words]
        self.found: dict[int, range] = {}  # Where the model wrote each word, rightly or not.
        self.misread: set[int] = set()
        self._order = [at for at, letters in enumerate(self.keys) if letters]
        self._letters = b"".join(self.keys)
        self._starts = [0, *accumulate(len(self.keys[word]) for word in self._order)]
        self._free = bytearray(self.text.letters)  # With 0 for what is found.
        self._homes: dict[int, list[int]] = {}
        self._boxes = [block.box for block in blocks]
        for length, at_home in _RUNS:
            self._find_runs(length, at_home)
        self._pair_numbers()
        self._place_blocks()
        for length, at_home in _SHORT_RUNS:
            self._find_runs(length, at_home)
        self._pair_alike()

    def block_of(self, word: int) -> int:
        return self.text.block_at(self.found[word].start)

    def gaps(self) -> Iterator[tuple[int | None, list[int], int | None]]:
        """Each run of words that were not found, between the found words on either side."""
        before, run = None, []
        for word in self._order:
            if word not in self.found:
                run.append(word)
                continue
            if run:
                yield before, run, word
            before, run = word, []
        if run:
            yield before, run, None

    def extra(self, block: int) -> list[range]:
        """What the model wrote in `block` that the layer lacks, token by token."""
        stretches = _FREE.finditer(self._free, *self.text.bounds[block : block + 2])
        return [token for stretch in stretches for token in self.text.tokens(*stretch.span())]

    @cached_property
    def members(self) -> list[list[int]]:
        """The found words of each block, in the model's order."""
        members: list[list[int]] = [[] for _ in self.text.blocks]
        for word in sorted(self.found, key=lambda word: self.found[word].start):
            members[self.block_of(word)].append(word)
        return members

    @cached_property
    def extents(self) -> list[Box | None]:
        """Where each block's words really are."""
        return [Box.around([self.words[word].box for word in own]) for own in self.members]

    def _take(self, word: int, place: range) -> None:
        self.found[word] = place
        self._free[place.start : place.stop] = bytes(len(place))

    def _place_blocks(self) -> None:
        """A paragraph with no box is where most of its words were found, give or take a line."""
        words: dict[int, list[int]] = defaultdict(list)
        for word in self.found:
            words[self.block_of(word)].append(word)
        for at, own in words.items():
            length = self.text.bounds[at + 1] - self.text.bounds[at]
            is_most = 4 * sum(len(self.keys[word]) for word in own) > 3 * length
            if is_most and not self._boxes[at] and self.text.blocks[at].kind != "table":
                box, line = (
                    around([self.words[word].box for word in own]),
                    round(self.words[own[0]].size),
                )
                self._boxes[at] = Box(
                    box.left - 4 * line, box.top - line, box.right + 4 * line, box.bottom + line
                )
        self._homes.clear()

    def _homes_of(self, word: int) -> list[int]:
        """The blocks that have the word in their box, or that have no box."""
        if word not in self._homes:
            own = self.words[word]
            self._homes[word] = [
                at
                for at, box in enumerate(self._boxes)
                if not box or inside(own.box, box, own.size)
            ]
        return self._homes[word]

    def _find_runs(self, length: int, at_home: bool) -> None:
        order, starts, found = self._order, self._starts, self.found.keys()
        cursor, last = 0, len(order)
        for at, word in enumerate(order):
            if word not in found and (end := bisect_left(starts, starts[at] + length)) <= last:
                run = self._letters[starts[at] : starts[end]]
                if found.isdisjoint(order[at:end]) and run in self._free:
                    for position in self._places(run, word if at_home else None, cursor):
                        if self._grow(at, position, end - at):
                            break
            cursor = self.found[word].stop if word in self.found else cursor

    def _places(self, run: bytes, word: int | None, cursor: int) -> list[int]:
        """Where `run` is free, the nearest after `cursor` first."""
        bounds = self.text.bounds
        homes = self._homes_of(word) if word is not None else None
        places: list[int] = []
        for start, end in ((cursor, len(self._free)), (0, cursor + len(run) - 1)):
            for _ in range(_MAX_TRIES):
                if (start := self._free.find(run, start, end)) < 0:
                    break
                block = self.text.block_at(start)
                if homes is None or block in homes:
                    places.append(start)
                    start += 1
                else:
                    start = bounds[block + 1]
            if len(places) >= _MAX_TRIES:
                break
        return places

    def _grow(self, at: int, position: int, least: int) -> bool:
        """Takes the words on both sides of `_order[at]` that the model has there too."""
        order, keys, free = self._order, self.keys, self._free
        cuts, first, last = [position], at, at
        while first and (word := order[first - 1]) not in self.found:
            if not free.endswith(keys[word], 0, cuts[-1]):
                break
            cuts.append(cuts[-1] - len(keys[word]))
            first -= 1
        cuts.reverse()
        while last < len(order) and (word := order[last]) not in self.found:
            if not free.startswith(keys[word], cuts[-1]):
                break
            cuts.append(cuts[-1] + len(keys[word]))
            last += 1
        # Only the spaces inside a run may differ: it must not end in the middle of a word.
        whole = [index for index, cut in enumerate(cuts) if cut in self.text.edges]
        if not whole or whole[-1] - whole[0] < max(least - 1, 1):
            return False
        for index in range(whole[0], whole[-1]):
            self._take(order[first + index], range(cuts[index], cuts[index + 1]))
        return True

    def _after(self, word: int | None) -> list[range]:
        """The free tokens that follow a found word."""
        if word is None:
            return []
        start = self.found[word].stop
        end = self._free.find(0, start, start + _MAX_WORD)
        return self.text.tokens(start, end if end >= 0 else min(start + _MAX_WORD, len(self._free)))

    def _before(self, word: int | None) -> list[range]:
        if word is None:
            return []
        end = self.found[word].start
        start = max(end - _MAX_WORD, 0)
        return self.text.tokens(max(self._free.rfind(0, start, end) + 1, start), end)

    def _pair(self, word: int, token: range) -> None:
        if self.text.letters[token.start : token.stop] != self.keys[word]:
            self.misread.add(word)
        self._take(word, token)

    def _pair_numbers(self) -> None:
        """Numbers in the same place, one for one. Two that are swapped would else be found."""
        for before, run, after in list(self.gaps()):
            tokens = self._after(before)
            if before is None or after is None or len(tokens) != len(run):
                continue
            written = [self.text.letters[token.start : token.stop] for token in tokens]
            ends = (self.words[before].box, self.words[after].box)
            if tokens[-1].stop == self.found[after].start and all(
                (letters == self.keys[word] or (has_digit(letters) and has_digit(self.keys[word])))
                and any(same_row(self.words[word].box, end) for end in ends)
                and token.start not in self.text.in_math
                for word, letters, token in zip(run, written, tokens, strict=True)
            ):
                for word, token in zip(run, tokens, strict=True):
                    self._pair(word, token)

    def _pair_alike(self) -> None:
        for before, run, after in list(self.gaps()):
            for words, anchor, step in ((run, before, 1), (run[::-1], after, -1)):
                tokens = (self._after if step > 0 else self._before)(anchor)[::step]
                for word in words:
                    if word not in self.found and self._pair_best(word, tokens[:3], _ALIKE):
                        tokens = (self._after if step > 0 else self._before)(word)[::step]
        self._pair_numbers()
        # A cell or a line by itself has no neighbour to go by.
        extras = [self.extra(block) for block in range(len(self.text.blocks))]
        for _, run, _ in list(self.gaps()) if any(extras) else ():
            for word in run:
                homes = self._homes_of(word)
                tokens = [token for block in homes for token in extras[block]]
                if len(tokens) <= _MAX_CANDIDATES and len(self.keys[word]) >= 4:
                    self._pair_best(word, tokens, 0.75)

    def _pair_best(self, word: int, tokens: list[range], least: float) -> bool:
        """Two tokens together are tried as well, since the model may have added a space."""
        homes = self._homes_of(word) if tokens else []
        tokens = [token for token in tokens if self.text.block_at(token.start) in homes]
        for one, other in pairwise(list(tokens)):
            start, end = min(one.start, other.start), max(one.stop, other.stop)
            if (
                end - start == len(one) + len(other)
                and len({*map(self.text.block_at, (start, end - 1))}) == 1
            ):
                tokens.append(range(start, end))
        best = None
        for token in tokens:
            written = bytes(self._free[token.start : token.stop])
            if 0 in written or token.start in self.text.in_math or len(written) > _MAX_WORD:
                continue
            pair = SequenceMatcher(None, written.decode(errors="ignore"), self.keys[word].decode())
            if pair.real_quick_ratio() >= least and (ratio := pair.ratio()) >= least:
                best, least = token, ratio + 1e-9
        if best:
            self._pair(word, best)
        return best is not None


def has_digit(letters: bytes) -> bool:
    return letters != letters.translate(None, b"0123456789")
