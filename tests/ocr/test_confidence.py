"""Mistral's confidence scores, through its SDK."""

import base64
import math

import pytest
from mistralai.client import Mistral

from galley.server.ocr import words
from tests.ocr.script import KEY, document, region

TABLE = "<table><tr><td>Port</td><td>Count</td></tr><tr><td>Bergen</td><td>41</td></tr></table>"
ANSWER = region("title", "Page 0") + region("text", "Paid 12.50 in full") + region("table", TABLE)


@pytest.fixture
def read(frontend, script, monkeypatch):
    def run(granularity, unsure=(), **options):
        """The first token of each piece of text in `unsure` gets its probability."""
        odds = {script.tokens(ANSWER[: ANSWER.index(text)]): (p, None) for text, p in unsure}
        monkeypatch.setattr(frontend.core, "odds", odds)
        script.answers[0] = ANSWER
        url = f"data:;base64,{base64.b64encode(document(1)).decode()}"
        with Mistral(api_key=KEY, server_url=frontend.url) as client:
            return client.ocr.process(
                model="mistral-ocr-latest",
                document={"type": "document_url", "document_url": url},
                confidence_scores_granularity=granularity,
                **options,
            ).pages[0]

    return run


def test_the_engine_is_not_asked_unless_the_request_is(read, script):
    assert not read(None).confidence_scores
    assert script.params[0].logprobs is None


def test_each_word_has_the_score_of_its_own_tokens(read):
    page = read("word", [("50", 0.2), ("41", 0.5), ("100", 0.01)])
    scores = page.confidence_scores
    listed = scores.word_confidence_scores
    expected = "Page 0 Paid 12.50 in full Port Count Bergen 41"
    assert " ".join(word.text for word in listed) == expected
    assert all(page.markdown.startswith(word.text, word.start_index) for word in listed)
    assert [word.text for word in listed if word.confidence < 1] == ["12.50", "41"]
    shares = [word.confidence for word in listed]
    assert 0.2 < scores.minimum_page_confidence_score == min(shares)
    assert scores.average_page_confidence_score == pytest.approx(sum(shares) / len(shares))


def test_a_pages_score_is_of_its_tokens_without_those_of_boxes(read):
    scores = read("page", [("50", 0.2), ("100", 0.01)]).confidence_scores
    assert scores.minimum_page_confidence_score == pytest.approx(0.2)
    assert 0.9 < scores.average_page_confidence_score < 1
    assert not scores.word_confidence_scores


def test_a_table_that_is_moved_takes_its_scores_along(read):
    page = read("word", [("41", 0.5)], table_format="markdown")
    (table,) = page.tables
    (word,) = [word for word in table.word_confidence_scores if word.confidence < 1]
    assert table.content[word.start_index :].startswith("41 |")
    assert page.confidence_scores.word_confidence_scores[-1].text == "full"
    assert page.confidence_scores.minimum_page_confidence_score == word.confidence


def test_blocks_are_scored_too(frontend, script, monkeypatch):
    at = script.tokens(ANSWER[: ANSWER.index("50")])
    monkeypatch.setattr(frontend.core, "odds", {at: (0.2, None)})
    script.answers[0] = ANSWER
    fields = {"confidence_scores_granularity": "block", "include_blocks": True}
    (page,) = frontend.http.post("/v1/ocr", files={"file": document(1)}, data=fields).json()[
        "pages"
    ]
    least = [
        block["confidence_scores"]["minimum_content_confidence_score"] for block in page["blocks"]
    ]
    assert [score < 1 for score in least] == [False, True, False]


def test_words_are_found_though_moved_escaped_or_split_into_bytes():
    pieces = [
        ("<text>", 0.1),
        ("a_b", 0.9),
        (" ", 1),
        ("", 0.3),
        ("é", 0.8),
        ("<cap>", 0.1),
        ("Fig", 0.6),
    ]
    tokens = [{"token": text, "logprob": math.log(share)} for text, share in pieces]
    output = words.Output.of("".join(text for text, _ in pieces), tokens)
    (((*found,),),) = words.align([output], [[r"Fig a\_b é ![img-0.jpeg](img-0.jpeg) added"]])
    assert {word.text: [round(math.exp(p), 2) for p in word.logprobs] for word in found} == {
        "Fig": [0.6],
        r"a\_b": [0.9],
        "é": [0.3, 0.8],
        "added": [],
    }
