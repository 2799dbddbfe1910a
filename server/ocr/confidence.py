"""Mistral's confidence scores, from the log-probabilities of each word's tokens."""

import math
from statistics import fmean

from galley.server.ocr import schema
from galley.server.ocr.words import Word


def texts(page: schema.OcrPage, granularity: schema.Granularity) -> list[list[str]]:
    """What `fill` needs the words of."""
    blocks = (page.blocks or []) if granularity == "block" else []
    return [[page.markdown], *([item.content for item in items] for items in (page.tables, blocks))]


def fill(
    page: schema.OcrPage, granularity: schema.Granularity, words: list[list[list[Word]]]
) -> None:
    (body,), tables, blocks = words
    every = [word for text in (body, *tables) for word in text]
    if granularity == "page":
        scores = [math.exp(logprob) for word in every for logprob in word.logprobs or [0]]
    else:
        scores = list(map(_score, every))
    scores = scores or [float(page.finish_reason == "stop")]
    page.confidence_scores = schema.PageScores(
        average_page_confidence_score=fmean(scores),
        minimum_page_confidence_score=min(scores),
        word_confidence_scores=_listed(body) if granularity == "word" else [],
    )
    for table, text in zip(page.tables, tables, strict=True):
        table.word_confidence_scores = _listed(text) if granularity == "word" else None
    for block, text in zip(page.blocks or [], blocks, strict=False):
        scores = list(map(_score, text))
        block.confidence_scores = schema.BlockScores(
            average_content_confidence_score=fmean(scores) if scores else None,
            minimum_content_confidence_score=min(scores, default=None),
        )


def _score(word: Word) -> float:
    """A word that the model did not write comes from the PDF itself."""
    return math.exp(fmean(word.logprobs or [0]))


def _listed(words: list[Word]) -> list[schema.WordScore]:
    return [
        schema.WordScore(text=word.text, confidence=_score(word), start_index=word.start)
        for word in words
    ]
