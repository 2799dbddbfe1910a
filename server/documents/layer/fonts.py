"""Whether a font's glyphs are what its map to Unicode says, judged by their heights."""

from dataclasses import dataclass

import numpy as np

from galley.server.documents.layer.canvas import Flags
from galley.server.documents.layer.characters import Characters

_SHORT = [*b"acemnorsuvwxz"]
_TALL = [*b"bdhklABCDEFGHIKLMNOPRSTUVWXYZ0123456789"]
_LOW = [*b".,"]
# With fewer different glyphs, heights can fit by chance.
_MIN_KINDS = 8


@dataclass(frozen=True)
class Verdict:
    sound: set[int]  # Fonts whose `a` is short and whose `b` is tall.
    garbled: Flags  # Characters of a font in which that is not so.
    symbols: Flags  # Signs that claim to be Latin letters, such as `¼` for `=`.


def judge(characters: Characters, seen: Flags) -> Verdict:
    codes, fonts = characters.codes, characters.fonts
    heights = (characters.boxes[:, 3] - characters.boxes[:, 1]) / characters.sizes
    short, tall, low = (np.isin(codes, each) for each in (_SHORT, _TALL, _LOW))
    seen = seen & (codes > ord(" "))
    proven, likely, broken, signs = (set[int]() for _ in range(4))
    for font in np.unique(fonts[seen]).tolist():
        every = seen & (fonts == font)
        own = every & characters.upright & (short | tall | low)
        is_varied = len(np.unique(codes[every])) >= _MIN_KINDS
        scale = np.median(heights[own & tall]) if (own & tall).any() else 0.7
        shares = heights[own] / max(scale, 0.45)
        expected = np.where(tall[own], abs(shares - 1) < 0.13, shares < 0.87)
        fit = np.where(low[own], shares < 0.55, expected).mean() if own.any() else None
        if fit is not None and fit >= 0.9:
            (proven if is_varied else likely).add(font)
        elif not is_varied and characters.upright[every].any():
            signs.add(font)
        elif fit is not None and fit < 0.7 and own.sum() >= _MIN_KINDS:
            broken.add(font)
    garbled = np.isin(fonts, [*broken])
    # What broke most of a page's fonts has broken the rest.
    if 2 * np.count_nonzero(garbled & seen) > np.count_nonzero(seen):
        garbled, likely = ~np.isin(fonts, [*proven]), set()
    symbols = np.isin(fonts, [*signs]) & characters.embedded & (codes > ord(" ")) & (codes < 0x100)
    return Verdict(proven | likely, garbled & seen, symbols & ~garbled)
