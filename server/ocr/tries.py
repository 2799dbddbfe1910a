"""Chooses between a page's first try, which looped, and its second."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from galley.server.core.types import Json
from galley.server.documents.findings import Finding
from galley.server.ocr.reply import PageResult

# The values of a recipe's `ocr.retry` that let the model go on for longer, and change no token.
PATIENCE = ("repetition_detection", "max_tokens")
# So many tokens that stand twice on a page are a repeat, not a turn of phrase.
_REPEAT = 12
_SAME_START = 20
_WORD = re.compile(r"[^\W\d_]+")


def better(first: PageResult, second: PageResult) -> PageResult:
    if second.finish_reason != "stop":
        return max(first, second, key=_distinct_words)
    # A try that stops with far fewer words than the first has skipped text.
    whole = second.blocks and 2 * _distinct_words(second) >= _distinct_words(first)
    return second if whole else first


def broke_a_repeat(tokens: Sequence[Json]) -> bool:
    """Whether a ban or a penalty kept the model from going on with text that it was repeating.

    `tokens` are a chat reply's log-probabilities, which are from before any ban.
    """
    texts = [token["token"] for token in tokens]
    seen = set()
    for at in range(_REPEAT, len(texts)):
        before = tuple(texts[at - _REPEAT : at])
        wanted = max(tokens[at]["top_logprobs"], key=lambda top: top["logprob"])
        sure = wanted["logprob"] > math.log(0.5)
        if sure and wanted["token"] != texts[at] and (before, wanted["token"]) in seen:
            return True
        seen.add((before, texts[at]))
    return False


def in_doubt(first: PageResult, second: PageResult) -> PageResult:
    """The second try, but with the blocks that the first had finished before it looped."""
    kept = []
    for ours, theirs in zip(first.blocks[:-1], second.blocks, strict=False):
        if ours.kind != theirs.kind or ours.content[:_SAME_START] != theirs.content[:_SAME_START]:
            break
        kept.append(ours)
    message = "The model looped, and its second try was kept from repeating text that may repeat."
    doubt = Finding("doubt", "second_try", message)
    return replace(second, blocks=kept + second.blocks[len(kept) :], findings=[doubt])


def _distinct_words(result: PageResult) -> int:
    """How much was read; a loop adds length or numbers, but no words."""
    return len({word for block in result.blocks for word in _WORD.findall(block.content)})
