"""Finds the model's tokens behind each word of a page's Markdown. This runs in worker processes."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

# Tags, boxes, comments, and links to the page's figures and tables.
_MARKUP = re.compile(
    r"<\|ref\|>[^<>]*<\|/ref\|>|<\|det\|>[^<>]*<\|/det\|>|<!--[^<>]*-->|(?<!\\)<[/|a-z_][^<>\n]*>"
    r"|!?\[((?:img|tbl)-\d+\.\w+)\]\(\1\)"
)
_WORD = re.compile(r"\S+")
_LETTER = re.compile(r"[^\W_]")
# What a parser leaves as it is.
_PIECE = re.compile(r"[^\W_]+|[.,:;$%/]")
_NEAR = 8


class Output(NamedTuple):
    """What the model wrote, with where each token ends in it."""

    text: str
    ends: Sequence[int]
    logprobs: Sequence[float]

    @classmethod
    def of(cls, text: str, tokens: Sequence[dict[str, Any]]) -> "Output":
        """`tokens` are a chat reply's. Decoded one by one, they may lack spaces or some bytes."""
        ends, at = array("i"), 0
        for token in tokens:
            whole = token["token"]
            piece = whole if text.startswith(whole, at) else whole.strip()
            if (found := text.find(piece, at, at + len(piece) + _NEAR)) >= 0:
                at = found + len(piece)
            ends.append(at)
        return cls(text, ends, array("f", [token["logprob"] for token in tokens]))


class Word(NamedTuple):
    text: str
    start: int
    logprobs: list[float]  # Empty for a word that the model did not write.


def align(outputs: list[Output], groups: list[list[str]]) -> list[list[list[Word]]]:
    """The words of each text. The texts of a group follow each other on the page."""
    written = [piece for output in outputs for piece in _written(output)]
    matcher = SequenceMatcher(None, [], [text for text, _ in written])
    return [_words(texts, written, matcher) for texts in groups]


def _written(output: Output) -> Iterator[tuple[str, list[tuple[int, float]]]]:
    for piece in _PIECE.finditer(_blanked(output.text)):
        first, last = (bisect_right(output.ends, at) for at in (piece.start(), piece.end() - 1))
        # The first bytes of a character are tokens with no text.
        while first > 1 and output.ends[first - 2] == piece.start() and not piece[0].isascii():
            first -= 1
        yield piece[0], list(enumerate(output.logprobs[first : last + 1], first))


def _words(
    texts: list[str], written: list[tuple[str, list[tuple[int, float]]]], matcher: Any
) -> list[list[Word]]:
    spans = [
        (number, word)
        for number, text in enumerate(texts)
        for word in _WORD.finditer(_blanked(text))
        if _LETTER.search(word[0])
    ]
    pieces = [
        (at, piece) for at, (_, word) in enumerate(spans) for piece in _PIECE.findall(word[0])
    ]
    matcher.set_seq1([piece for _, piece in pieces])
    pairs = {a + at: b + at for a, b, size in matcher.get_matching_blocks() for at in range(size)}
    # What is left was moved, as a caption is, or is too common for the matcher to start from.
    spare: dict[str, list[int]] = {}
    for at in sorted(set(range(len(written))) - set(pairs.values()), reverse=True):
        spare.setdefault(written[at][0], []).append(at)
    tokens: list[dict[int, float]] = [{} for _ in spans]
    for at, (span, piece) in enumerate(pieces):
        if at in pairs or spare.get(piece):
            tokens[span].update(written[pairs[at] if at in pairs else spare[piece].pop()][1])
    words: list[list[Word]] = [[] for _ in texts]
    for (number, word), found in zip(spans, tokens, strict=True):
        words[number].append(Word(word[0], word.start(), list(found.values())))
    return words


def _blanked(text: str) -> str:
    return _MARKUP.sub(lambda found: " " * len(found[0]), text)
