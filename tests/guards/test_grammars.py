"""Output grammars are tried, by the real xgrammar, in a process that may die."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from galley.server.guards.grammars import Grammars
from galley.server.guards.limits import Limits
from tests.guards.capacities import SLOW_SCHEMA, STACK_BREAKER
from tests.guards.harness import refusal

SCHEMA = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(30)}}
TAG = {"structures": [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}], "triggers": ["<a"]}


@pytest.fixture(scope="module")
def grammars():
    grammars = Grammars(Limits())
    yield grammars
    grammars.close()


def check(grammars, **constraint):
    return asyncio.run(grammars.check(SimpleNamespace(**constraint)))


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": SCHEMA},
        {"json": json.dumps(SCHEMA)},
        {"regex": r"\d{4}-\d\d"},
        {"choice": ["yes", 'n"o']},
        {"grammar": 'root ::= "a" | "b"'},
        {"structural_tag": json.dumps(TAG)},
        # Merely wrong: vLLM explains these.
        {"regex": "("},
        {"structural_tag": "{"},
    ],
)
def test_ordinary_grammars_pass(grammars, constraint):
    assert check(grammars, **constraint) is None


def test_a_crash_is_a_refusal_and_the_next_grammar_is_tried(grammars):
    with refusal("schema_too_complex"):
        check(grammars, json=STACK_BREAKER)
    check(grammars, regex="after")


def test_a_slow_schema_is_refused_and_remembered(grammars, monkeypatch):
    with refusal("limit_schema_seconds"):
        check(grammars, json=SLOW_SCHEMA)
    monkeypatch.setattr(grammars, "_try", None)
    with refusal("limit_schema_seconds"):
        check(grammars, json=SLOW_SCHEMA)


def test_a_grammar_that_is_slow_only_for_a_large_vocabulary():
    """Against single bytes it compiles within the limit."""
    grammars = Grammars(Limits(schema_seconds=0.3))
    pattern = "".join(f"[^{chr(0x100 + n)}]{{1,60}}" for n in range(24))
    with contextlib.closing(grammars), refusal("limit_schema_seconds"):
        check(grammars, regex=pattern)


@pytest.mark.parametrize(("width", "expected"), [(1, [7]), (2, [7, 8]), (3, [7, 8, 0])])
def test_a_backend_fills_a_shared_mask_of_another_width(width, expected):
    import torch

    from galley.server.engine.plugin.grammar_backends import _fit_any_mask

    def fill(mask, index):
        mask[index] = torch.tensor([7, 8])  # fails on any other width, as the backends do

    grammar, mask = SimpleNamespace(fill_bitmask=fill), torch.full((2, width), -1)
    _fit_any_mask(grammar, torch.zeros(1, 2, dtype=torch.long))
    grammar.fill_bitmask(mask, 1)
    assert mask.tolist() == [[-1] * width, expected]


def test_a_killed_process_is_replaced(grammars):
    process = grammars._process
    process.kill()
    process.wait()
    with refusal("schema_too_complex"):
        check(grammars, json=json.dumps(STACK_BREAKER))
