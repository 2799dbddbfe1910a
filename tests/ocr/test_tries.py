"""A second try may not change text that truly repeats."""

import pytest

from galley.server.ocr import tries
from tests.ocr.script import LOOP, document, region

CLAUSE = "The tenant shall pay 900 dollars on the first day of each month, without deduction."
BROKEN = CLAUSE.replace("deduction", "delay")


@pytest.fixture
def read(frontend, script, monkeypatch):
    def run(first, second, banned):
        """`banned` is the second try's word, and the one that the model wanted instead."""
        encode = lambda text: frontend.tokenizer.encode(text, add_special_tokens=False)  # noqa: E731
        chosen, wanted = encode(second), encode(second.replace(*banned))
        at = next(at for at, ids in enumerate(zip(chosen, wanted)) if ids[0] != ids[1])  # noqa: B905
        monkeypatch.setattr(frontend.core, "odds", {at: (0.01, wanted[at])})
        script.answers = {0: first, (0, "retry"): second}
        return frontend.http.post("/v1/ocr", files={"file": document(1)}).json()["pages"][0]

    return run


def test_a_page_that_truly_repeats_comes_back_as_printed(read, script):
    printed = "".join([f"{CLAUSE} "] * (count := 1 + 700 // script.tokens(f"{CLAUSE} ")))
    page = read(
        region("text", printed), region("text", f"{CLAUSE} {BROKEN}"), ("delay", "deduction")
    )
    assert script.asked == [0, (0, "retry"), 0]
    assert (page["outcome"], page["markdown"].count(CLAUSE)) == ("stop", count)
    assert script.params[0].extra_args["window_size"] == 90


def test_a_repeat_that_only_a_ban_got_past_is_kept_as_first_read_and_in_doubt(read):
    first = region("text", CLAUSE) * 2 + region("text", LOOP * 2)
    second = region("text", CLAUSE) + region("text", BROKEN) + region("text", "The end")
    page = read(first, second, ("delay", "deduction"))
    assert page["markdown"].startswith(f"{CLAUSE}\n\n{CLAUSE}\n\nThe end\n\n<!-- truncated: doubt")
    assert "second_try" in [found["kind"] for found in page["findings"]]


def test_another_choice_outside_any_repeat_is_no_cause_for_doubt(read, script):
    page = read(region("text", LOOP), region("text", BROKEN), ("delay", "deduction"))
    assert (page["outcome"], script.asked) == ("stop", [0, (0, "retry")])


@pytest.mark.parametrize(("logprob", "broke"), [(-0.1, True), (-1.0, False)])
def test_only_a_repeat_that_the_model_was_sure_of_counts(logprob, broke):
    words = CLAUSE.split() + BROKEN.split()
    tokens = [{"token": word, "top_logprobs": [{"token": word, "logprob": -2}]} for word in words]
    tokens[-1]["top_logprobs"].append({"token": "deduction.", "logprob": logprob})
    assert tries.broke_a_repeat(tokens) == broke
