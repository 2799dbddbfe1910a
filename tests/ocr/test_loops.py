"""A model that loops or does not finish: the second try, and what is kept."""

import pytest

from tests.ocr.requests import outcomes
from tests.ocr.script import LOOP, document, region, until


def test_a_page_that_loops_is_tried_again_in_another_way(frontend, upload, script):
    script.answers = {1: region("text", LOOP), (1, "retry"): region("text", "Read at last")}
    loops = frontend.metric("galley_ocr_loops_total")
    assert outcomes(upload(document(2))) == [("stop", "Page 0"), ("stop", "Read at last")]
    assert [script.params[key].extra_args["window_size"] for key in (1, (1, "retry"))] == [90, 1024]
    assert frontend.metric("galley_ocr_loops_total") == loops + 1


def test_a_page_that_loops_twice_is_flagged_with_what_was_read(frontend, sdk, upload, script):
    script.answers = {0: region("title", "Kept") + region("text", LOOP * 2)}
    flagged = frontend.metric("galley_ocr_pages_total", outcome="repetition")
    (reason, markdown), other = outcomes(upload(document(2)))
    assert (reason, other) == ("repetition", ("stop", "Page 1"))
    assert script.asked.count((0, "retry")) == 1
    assert markdown.startswith("# Kept\n\nand again") and markdown.count("again") < 3
    assert markdown.endswith("\n\n<!-- truncated: repetition -->")
    assert frontend.metric("galley_ocr_pages_total", outcome="repetition") == flagged + 1
    assert sdk(document(1)).pages[0].markdown == markdown


COUNTING = " ".join(map(str, range(2000)))
SOME = "One two three four five six. "


@pytest.mark.parametrize(
    ("first", "second", "reason", "start"),
    [
        (SOME + COUNTING, SOME + COUNTING, "length", SOME),
        (SOME + COUNTING, SOME + "End.", "stop", SOME + "End."),
        (COUNTING, SOME + LOOP * 2, "repetition", SOME),
        (SOME + LOOP, "One.", "repetition", SOME),
        (LOOP, "", "repetition", "and again"),
    ],
    ids=["counts twice", "counts once", "gets further", "gives up early", "says nothing"],
)
def test_the_better_try_is_kept(upload, script, first, second, reason, start):
    script.answers = {0: first, (0, "retry"): second}
    ((found, markdown),) = outcomes(upload(document(1)))
    assert (found, markdown[: len(start)]) == (reason, start)


def test_a_table_with_many_empty_cells_is_no_loop(upload, script):
    rows = "".join(f"<tr><td>{number}</td>{'<td></td>' * 25}</tr>" for number in range(40))
    script.answers[0] = region("table", table := f"<table>{rows}</table>")
    assert (outcomes(upload(document(1))), script.asked) == ([("stop", table)], [0])


def test_a_blank_ledger_gets_through_on_the_second_try(upload, script):
    rows = f"<tr>{'<td></td>' * 8}</tr>" * 50
    script.answers[0] = region("table", table := f"<table>{rows}</table>") + "Signed"
    assert outcomes(upload(document(1))) == [("stop", f"{table}\n\nSigned")]
    assert script.asked == [0, (0, "retry")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "length"),
    [(None, 576), ({"max_pattern_size": 10, "min_count": 3}, 32), ({"max_pattern_size": 0}, 2000)],
)
def test_the_detector_ends_a_chat_and_says_so(frontend, script, stream, settings, length):
    script.answers[None] = LOOP
    reply = frontend.client.chat.completions.create(
        model="reader",
        messages=[{"role": "user", "content": "Read."}],
        stream=stream,
        extra_body={"repetition_detection": settings},
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join((c.delta if stream else c.message).content or "" for c in choices)
    ending = ("stop", None) if length == len(LOOP) else ("length", "repetition_detected")
    assert text == LOOP[:length]
    assert (choices[-1].finish_reason, getattr(choices[-1], "stop_reason", None)) == ending
    until(lambda: not frontend.core.running)
