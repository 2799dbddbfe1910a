"""Stop strings, in a reply that has thoughts and calls."""

import random

import pytest

from tests.engine.serving.formats import (
    tokenizer,
)
from tests.engine.serving.reader import HERMES, each_family, read


@each_family
@pytest.mark.parametrize("keep", [False, True])
def test_stop_strings_apply_to_the_text_alone(family, keep):
    calls = [("weather", {"city": "9.8"})]
    text = family.reply("Is 9.8 more?", calls, "It is 9.8, I think.", calls)
    got = read(family, text, stop=["never", "9.8"], include_stop_str_in_output=keep)

    assert got.thought == ("Is 9.8 more?" if family.reasoning_parser else "")
    assert (got.text, got.calls, got.stop) == ("It is " + "9.8" * keep, calls, "9.8")


def test_stop_strings_cut_the_text_where_a_search_of_it_would():
    rng = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(rng.choices("ab <\n", k=rng.randint(0, 30)))
        stops = ["".join(rng.choices("ab <\n", k=rng.randint(1, 4))) for _ in range(2)]
        keep = rng.random() < 0.5
        got = read(HERMES, HERMES.reply(text, text), stop=stops, include_stop_str_in_output=keep)

        stop = min((s for s in stops if s in text), key=lambda s: text.find(s) + len(s), default="")
        answer = text[: text.find(stop) + len(stop) * keep] if stop else text
        assert (got.thought, got.text, got.stop) == (text, answer, stop or None)


def test_the_line_breaks_after_a_thought_stop_nothing():
    text = HERMES.reply("Hm\n", "\n\nOne.\nTwo.")

    assert read(HERMES, text, stop=["\n"]).text == "One."
    assert read(HERMES, text, stop=["Two"]).text == "\n\nOne.\n"


@pytest.mark.parametrize(("least", "text"), [(0, ""), (1, "\n1"), (3, "\n1\n2")])
def test_stop_strings_wait_for_min_tokens(least, text):
    ids = [token for letter in "\n1\n2\n3" for token in tokenizer().encode(letter)]

    assert read(HERMES, ids, thinking=False, stop=["\n"], min_tokens=least).text == text
