"""Looks for letters all over a page, at every size, and counts which way they face."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from galley.server.documents.pixels import letters
from galley.server.documents.pixels.ink import Ink, measure, neighbours

# The height of the letters that the network knows best, in pixels of a patch.
_EM = 15
_SMALL_PAGE = 1000
_MAX_ZOOM = 32
_LEAST_FAINT_PAGE = 650
# Patches of each size.
_FIRST_LOOK = 24
_SECOND_LOOK = 96
_WHOLE_PAGE = 1200
# In pixels of a patch: about a word to each side.
_NEARBY = 90

Levels = dict[float, Image.Image]


@dataclass(frozen=True)
class Survey:
    """A vote is one patch of clear text, or several that are less clear."""

    # For each number of clockwise quarter turns that would set the page upright.
    votes: tuple[float, ...]
    mirrored: float
    clearest: float  # The most votes of a few words that are not mirrored.
    writing: float  # How many patches hold any writing, whichever way it faces.
    em: float  # The height of most letters in pixels, to within a third. 0 if there are none.

    @property
    def letters(self) -> float:
        return max(self.votes)

    @property
    def has_letters(self) -> bool:
        """Of the page's own. Some of those that show through from its back pass for such."""
        return self.clearest >= min(0.3 + 0.15 * self.mirrored, 0.75)

    @property
    def is_mirrored(self) -> bool:
        return self.mirrored > 3 + 2 * self.letters and not self.has_letters

    @property
    def turns(self) -> int:
        best = self.votes.index(self.letters)
        # Legible text is seldom taken for text across it. The columns of a blurred table are.
        across = max(self.votes[1 - best % 2 :: 2])
        return best if self.letters >= max(0.6 + 1.4 * self.votes[0], 2.5 * across) else 0

    @property
    def is_unsure(self) -> bool:
        """Whether the page may not be upright after its turns."""
        rest = max(vote for turns, vote in enumerate(self.votes) if turns != self.turns)
        if self.turns:
            return self.letters < 0.3 + 1.3 * rest
        upright, across = self.votes[0], max(self.votes[1::2])
        return rest > 0.5 + 0.75 * upright or across > 0.6 + 0.5 * upright


def survey(grey: Image.Image, ink: Ink | None = None, faint: bool = False) -> Survey:
    """Most pages are plain at a first look. On a `faint` one, a line may hide in show-through."""
    levels: Levels = {1: grey}
    # From afar, the blurred words of show-through look like letters.
    farthest = min(grey.size) / _LEAST_FAINT_PAGE if faint else _MAX_ZOOM
    while min(levels[zoom := max(levels)].size) >= letters.SIDE and zoom * 2 <= farthest:
        levels[zoom * 2] = levels[zoom].reduce(2)
    if min(grey.size) < _SMALL_PAGE:
        levels[0.5] = grey
    places = _places(ink or measure(grey))
    found, ranked = _look(levels, places, _FIRST_LOOK, (0,))
    if not found.writing or found.letters >= 2 + max(3 * sorted(found.votes)[-2], found.mirrored):
        return found
    if faint:
        return _look({ranked[0]: levels[ranked[0]]}, places, _WHOLE_PAGE, (0, 1, 2, 3))[0]
    best = {zoom: levels[zoom] for zoom in ranked[:3]}
    found = _look(best, places, _SECOND_LOOK, (1, 2))[0]
    if found.letters >= 2 * sorted(found.votes)[-2]:
        return found
    # The network's own leaning could decide so close a vote. Over all four ways it cancels out.
    return _look(best, places, _SECOND_LOOK, (0, 1, 2, 3))[0]


def _places(ink: Ink) -> NDArray[np.float64]:
    """Points with ink, [N, 2], shuffled so that dark and crowded ones tend to come first."""
    marks = ink.marks()
    odds = marks * np.sqrt(ink.contrast, dtype=np.float32) * neighbours(marks).clip(0, 6) ** 8.0
    rows, columns = np.nonzero(odds)
    order = np.argsort(np.random.default_rng(0).exponential(size=len(rows)) / odds[rows, columns])
    places: NDArray[np.float64] = (np.stack([columns, rows], 1)[order[:12_000]] + 0.5) * ink.cell
    return places


def _look(
    levels: Levels, places: NDArray[np.float64], count: int, ways: tuple[int, ...]
) -> tuple[Survey, list[float]]:
    """Also the zooms, with the clearest first. Each patch is seen after each of `ways` turns."""
    votes, clearest, writing = np.zeros((len(levels), 2, 4)), 0.0, 0.0
    for row, (zoom, image) in zip(votes, levels.items(), strict=True):
        # One patch for each square of the page, so that no word is counted many times.
        squares = (places // (zoom * letters.SIDE * 0.6)) @ (1, 1 << 20)
        chosen = places[np.sort(np.unique(squares, return_index=True)[1])[:count]]
        if not len(chosen):
            break
        patches = letters.standardised(np.stack([_patch(image, zoom, *at) for at in chosen]))
        odds = np.zeros((len(patches), 2, 4))  # Plain or mirrored, by turns.
        for way in ways:
            turned = letters.classify(np.rot90(patches, way, (1, 2)))[:, : letters.NO_TEXT]
            odds += np.roll(turned.reshape(-1, 2, 4), -way, 2) / len(ways)
        # A patch votes by the lead of its best turn, so that guesses add up to little.
        row += (np.maximum(odds - np.sort(odds)[..., 2:3], 0) ** 2).sum(0)
        writing = max(writing, (odds.sum((1, 2)) > 0.92).sum())
        xs, ys = (np.abs(side[:, None] - side) < _NEARBY * zoom for side in chosen.T)
        plain, mirrored = ((xs & ys) @ odds[:, side] ** 3 for side in (0, 1))
        clearest = max(clearest, (plain.max(1) - 2 * mirrored.max(1)).max())
    plain, mirrored = votes.sum(0)
    weights = votes[:, 0].max(1) ** 2 + 1e-9
    em = _EM * 2 ** np.average(np.log2(list(levels)), weights=weights) * (plain.max() >= 0.8)
    found = Survey(tuple(plain.tolist()), *map(float, (mirrored.max(), clearest, writing, em)))
    strength = dict(zip(levels, votes.max((1, 2)), strict=True))
    return found, sorted(levels, key=lambda zoom: -strength[zoom])


def _patch(image: Image.Image, zoom: float, x: float, y: float) -> NDArray[np.uint8]:
    side = int(letters.SIDE * min(zoom, 1))
    left, top = (
        max(min(int(at / max(zoom, 1) - side / 2), length - side), 0)
        for at, length in zip((x, y), image.size, strict=True)
    )
    part = image.crop((left, top, min(left + side, image.width), min(top + side, image.height)))
    if zoom < 1:
        part = part.resize((part.width * 2, part.height * 2))
    pixels = np.asarray(part)
    if part.size == (letters.SIDE, letters.SIDE):
        return pixels
    return np.pad(pixels, [(0, letters.SIDE - length) for length in pixels.shape], "median")
