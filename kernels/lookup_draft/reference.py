"""The look-up drafter in numpy: the kernel's specification, and what a CPU runs."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from galley.kernels import lookup_draft as op
from galley.kernels.lookup_draft import scores

if TYPE_CHECKING:
    import torch

Ints = NDArray[np.int32]
_HALF_MASK = (1 << scores.HALF) - 1
_BITS = 2 ** np.arange(op.CONTEXT - 1, -1, -1, dtype=np.float32)
# A vote's weight, by how far its score is below the best. It halves every four points.
_GAPS = np.arange(80)
_VOTES = ((8 - _GAPS % 4) << 13) >> _GAPS // 4


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[int]
    origins: list[int]


class Votes(NamedTuple):
    """One source's voters."""

    tokens: Ints
    points: Ints
    entries: list[Ints]  # The four that add up to the points.


class Guess(NamedTuple):
    token: int
    share: int  # Of the votes, out of CERTAIN.
    origin: int
    votes: list[Votes]


class Window:
    """Consecutive places of one source. They all move on by one with each token."""

    def __init__(self, source: Ints, first: int, stop: int, context: Ints) -> None:
        self.first, self.count, self.moved = first, stop - first, 0
        self._text = _padded(source, first - op.CONTEXT + 1, stop + op.MAX_DRAFT + 1)
        before = np.ndarray((op.CONTEXT, self.count), np.int32, self._text, strides=(4, 4))
        self._agreement = (_BITS @ (before == context[:, None]).astype(np.float32)).astype(np.int32)

    def voters(self, cursor: int, lag: int, anchor: int) -> tuple[Ints, Ints, list[Ints]]:
        """The places that vote, the token of each, and its four entries of the table."""
        following = self._following()
        voting = (self._agreement & 3).astype(bool)
        resume = cursor - self.first
        voting[max(resume, 0) : max(resume + scores.RESUME, 0)] = True
        voting &= following >= 0
        lanes = voting.nonzero()[0]
        agreement, places = self._agreement[lanes], lanes + self.first
        row = scores.FROM_CURSOR + (min(max(lag, 1), scores.LAGS) - 1) * 2 * scores.REACH
        entries = [
            agreement & _HALF_MASK,
            (agreement >> scores.HALF & _HALF_MASK) + scores.FAR,
            _distance(places, anchor) + scores.FROM_ANCHOR,
            _distance(places, cursor) + row,
        ]
        return places, following[lanes], entries

    def move(self, token: int, append: bool) -> None:
        """With `append`, the source is the request's own tokens, and `token` joins it."""
        self._agreement += self._agreement
        self._agreement += self._following() == token
        self.first += 1
        self.moved += 1
        if append:
            self._text[op.CONTEXT + self.count + self.moved - 1] = token

    def _following(self) -> Ints:
        return self._text[op.CONTEXT + self.moved :][: self.count]


def draft_one(tokens: Ints, reference: Ints, state: Ints, k: int, floor: int = 0) -> Draft:
    """One request's draft, ended before its chance falls below `floor`. Updates `state`."""
    if not 0 <= k <= op.MAX_DRAFT:
        raise ValueError(f"expected a draft of at most {op.MAX_DRAFT} tokens, got {k}")
    found, chance = Draft([], [], []), op.CERTAIN
    for guess in islice(guesses(tokens, reference, state), k):
        chance = chance * guess.share // op.CERTAIN
        if chance < floor:
            break
        found.tokens.append(guess.token)
        found.chances.append(chance)
        found.origins.append(guess.origin)
    return found


def draft(
    sources: op.Sources,
    slots: "torch.Tensor",
    sampled: "torch.Tensor",
    out: op.Drafts,
    floor: int = 0,
) -> None:
    """Fill `out`. A row whose slot is negative, or that `sampled` no token, gets no draft."""
    tokens, ends, references, lengths, states = (tensor.numpy() for tensor in sources)
    for tensor in out:
        tensor.zero_()
    for row, (slot, count) in enumerate(zip(slots.tolist(), sampled.tolist(), strict=True)):
        if slot < 0 or count <= 0:
            continue
        own, reference = tokens[slot, : ends[slot]], references[slot, : lengths[slot]]
        found = draft_one(own, reference, states[slot], out.tokens.shape[1], floor)
        out.counts[row] = len(found.tokens)
        for tensor, values in zip(out[:3], found, strict=True):
            tensor.numpy()[row, : len(values)] = values


def guesses(tokens: Ints, reference: Ints, state: Ints) -> Iterator[Guess]:
    """Each next token, given the guesses before it."""
    time = len(tokens)
    row = min(max(time - int(state[op.LAST_TIME]) - 1, 0), int(state[op.LAST_ROW]))
    marks = state[row * op.MARKS :][: op.MARKS].tolist()
    first = _first_place(len(reference), marks, time, int(state[op.CALLS]))
    state[op.LAST_TIME] = time
    state[op.CALLS] += 1
    context = _padded(tokens, time - op.CONTEXT, time, -2)
    windows = [
        Window(reference, first, min(first + op.WINDOW, len(reference)), context),
        Window(tokens, max(time - 1 - op.WINDOW, -op.MAX_DRAFT), time - 1, context),
    ]
    for row in range(op.MAX_DRAFT):
        votes = [_vote(window, source, marks, time + row) for source, window in enumerate(windows)]
        state[row * op.MARKS :][: op.MARKS] = marks
        state[op.LAST_ROW] = row
        wanted = np.concatenate([each.tokens for each in votes])
        points = np.concatenate([each.points for each in votes])
        if not len(wanted):
            return
        # Only two tokens are counted: the best place's, and that of the best that differs.
        best = points.argmax()
        top = max(int(points[best]), 0)
        weights = _VOTES.take(top - points, mode="clip")
        others = wanted != wanted[best]
        total = int(weights.sum())
        mass = total - int(weights @ others)
        if mass < total - mass:
            rival = np.where(others, points, points.min() - 1).argmax()
            if (against := int(weights @ (wanted == wanted[rival]))) > mass:
                best, mass = rival, against
        token = int(wanted[best])
        share = mass * op.CERTAIN // (total + int(_VOTES.take(top, mode="clip")))
        yield Guess(token, share, op.REFERENCE if best < len(votes[0].tokens) else op.OWN, votes)
        for source, window in enumerate(windows):
            window.move(token, append=source == 1)


def _vote(window: Window, source: int, marks: list[int], time: int) -> Votes:
    """Also moves the source's marks to its best voter."""
    cursor = (op.CURSOR, op.OWN_CURSOR)[source]
    anchor = time if source else marks[op.ANCHOR]
    places, wanted, entries = window.voters(marks[cursor], time - marks[cursor + 1], anchor)
    points = scores.TABLES[source].take(entries).sum(axis=0)
    if len(points):
        best = points.argmax()
        agreement = entries[0][best]
        if agreement & 1:
            marks[cursor : cursor + 2] = int(places[best]), time
            if agreement == scores.LONG_MATCH and not source:
                marks[op.ANCHOR : op.ANCHOR + 2] = int(places[best]), time
    return Votes(wanted, points, entries)


def _first_place(length: int, marks: list[int], time: int, calls: int) -> int:
    """Where the reference's window starts: behind the anchor, or anywhere in turn when lost."""
    first = marks[op.ANCHOR] - scores.BEHIND
    if time - marks[op.ANCHOR_TIME] > scores.LOST and calls % 2:
        first = calls // 2 % (length // op.WINDOW + 1) * op.WINDOW - op.MAX_DRAFT
    return max(min(first, length - op.WINDOW), -op.MAX_DRAFT)


def _padded(source: Ints, start: int, stop: int, padding: int = -1) -> Ints:
    part = source[max(start, 0) : max(stop, 0)]
    padded = np.full(stop - start, padding, np.int32)
    padded[max(-start, 0) :][: len(part)] = part
    return padded


def _distance(places: Ints, mark: int) -> Ints:
    shifted: Ints = np.maximum(places - (mark - scores.REACH), 0)
    return np.minimum(shifted, 2 * scores.REACH - 1)
