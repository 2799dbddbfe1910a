"""SmolLM2 in float32, with look-up drafts on and off."""

import pytest

from support.drafts import chat, count_near_ties
from support.serving import SMOLLM, serve

pytestmark = pytest.mark.full

FLAGS = ("--enforce-eager", "--dtype", "float32", "--max-model-len", "1024")
TEXT = "The ferry leaves at nine, calls at both islands, and is back in the harbour before dark."
ASKED = (f"Repeat this sentence: {TEXT}", "Why is the sky blue?", "Count from 1 to 20.")


def test_greedy_and_seeded_replies_are_the_same_but_for_near_ties():
    with (
        serve(SMOLLM, *FLAGS, "--drafts", "on", wait=False) as on,
        serve(SMOLLM, *FLAGS) as off,
    ):
        on.wait_ready()
        sampling = ({}, {"temperature": 0.7, "seed": 1})
        asked = [(question, fields) for question in ASKED for fields in sampling]
        plain = [chat(off, question, 40, **fields)[0] for question, fields in asked]
        drafted = [
            chat(on, question, 40, f"{reply.text[:50]} {TEXT} {reply.text[50:]}", **fields)[0]
            for (question, fields), reply in zip(asked, plain, strict=True)
        ]
    ties = count_near_ties(drafted, plain, 1e-3)
    print(f"{ties} of {len(plain)} part at a near-tie")
    assert ties <= 1
    assert sum(reply.accepted for reply in drafted) > sum(len(reply.ids) for reply in plain) / 2
