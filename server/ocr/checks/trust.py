"""How far each of the layer's fonts is believed. A font's map to Unicode can be wrong."""

from collections import Counter, defaultdict

from galley.server.documents.layer.contents import FORM, FORMATTED, Contents
from galley.server.ocr.checks.matching import Match, has_digit

_MIN_AGREED = 3


class Trust:
    def __init__(self, match: Match, contents: Contents) -> None:
        self._match = match
        self._sound = contents.sound_fonts
        self._agreed: Counter[int] = Counter()
        self._misread: Counter[int] = Counter()
        self._numbers: Counter[int] = Counter()  # Those that agree, less those that do not.
        self._confirmed: dict[int, set[str]] = defaultdict(set)
        self._swaps: dict[tuple[int, str, str], set[bytes]] = defaultdict(set)
        for at in match.found:
            word, letters = match.words[at], match.keys[at]
            agrees = at not in match.misread
            self._numbers[word.font] += has_digit(letters) * (1 if agrees else -1)
            if agrees:
                self._agreed[word.font] += 1
                self._confirmed[word.font].update(word.text)
            else:
                self._misread[word.font] += 1
                for swap in self._swaps_in(at):
                    self._swaps[swap].add(letters)
        self.has_agreed = self._agreed.total() >= max(_MIN_AGREED, 2 * self._misread.total())

    def is_confirmed(self, word: int) -> bool:
        """Whether the model has read this word's font as the layer has it."""
        font = self._match.words[word].font
        return font in (FORM, FORMATTED) or self._agreed[font] >= max(
            _MIN_AGREED, 2 * self._misread[font]
        )

    def may_add(self, word: int) -> bool:
        """Where the model wrote nothing, the shapes of the font's glyphs are evidence enough."""
        font = self._match.words[word].font
        is_sound = font in self._sound and self._misread[font] <= self._agreed[font] + 2
        return (is_sound or self.is_confirmed(word)) and (
            self._numbers[font] > -_MIN_AGREED or not has_digit(self._match.keys[word])
        )

    def may_overrule(self, word: int) -> bool:
        if not (self.has_agreed and self.may_add(word)):
            return False
        # A glyph that the model never reads as the layer says, but twice as something else.
        return not any(
            len(self._swaps[font, printed, read]) > 1 and printed not in self._confirmed[font]
            for font, printed, read in self._swaps_in(word)
        )

    def knows_letters(self, word: int) -> bool:
        """Whether each has been seen to agree. Ligatures often map to some odd letter."""
        own = self._match.words[word]
        return all(letter in self._confirmed[own.font] for letter in own.text if letter.isalpha())

    def _swaps_in(self, word: int) -> list[tuple[int, str, str]]:
        place, font = self._match.found[word], self._match.words[word].font
        printed = self._match.keys[word].decode()
        read = self._match.text.letters[place.start : place.stop].decode(errors="ignore")
        pairs = zip(printed, read, strict=True) if len(printed) == len(read) else ()
        return [(font, one, other) for one, other in pairs if one != other]
