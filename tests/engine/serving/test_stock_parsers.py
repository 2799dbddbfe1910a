"""Formats that only vLLM's own parsers read."""

import logging
from unittest import mock

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from galley.server.engine.serving.parsing import stock
from tests.engine.serving.formats import (
    BY_NAME,
    CALLS,
    FAMILIES,
    LONG,
    PYTHONIC,
    STEP,
    Family,
    tokenizer,
)
from tests.engine.serving.reader import ARGUMENTS, WEATHER, read, setup, start


@pytest.mark.parametrize("family", [PYTHONIC, STEP], ids=str)
def test_another_format_is_read_by_vllms_parser_under_the_same_rules(family):
    calls = [CALLS[0], LONG]
    ids = tokenizer().encode(family.reply("Is 9.8 more?", calls))
    got, cut = read(family, ids, stop=["9.8", "way"]), read(family, ids, cut=len(ids) - 20)
    unknown = family.calls([("example", {"days": 1})])
    refused = read(family, family.reply("Hm", (unknown,)))

    assert (got.text, got.calls, got.finish) == ("", calls, "tool_calls")
    assert len([delta for delta in got.early if "tool_calls" in delta]) > 10
    assert (cut.text, cut.calls, len(cut.cut), cut.finish) == ("", calls[:1], 1, "length")
    assert (refused.text, refused.calls) == (unknown, [])


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("required", f'[{{"name": "weather", "parameters": {ARGUMENTS}}}]'),
        ({"type": "function", "function": {"name": "weather"}}, ARGUMENTS),
    ],
)
@pytest.mark.parametrize("family", [PYTHONIC, BY_NAME["lfm2+qwen3"]], ids=str)
def test_a_call_that_vllm_forces_as_bare_json(family, choice, text):
    got = read(family, family.reply("Hm", text), tool_choice=choice)

    assert (got.text, got.calls) == ("", WEATHER)


def test_another_parser_is_fed_ever_less_often(monkeypatch):
    monkeypatch.setattr(stock, "_FEEDS", 8)
    stock_class, text = setup(PYTHONIC)[1], "Hello there. " * 300
    with mock.patch.object(
        stock_class, "parse_delta", autospec=True, side_effect=stock_class.parse_delta
    ) as fed:
        assert read(PYTHONIC, text).text == text

    assert 8 < fed.call_count < 60


@pytest.mark.full
def test_every_parser_of_vllms_passes_text_on_and_logs_none_of_it(caplog):
    logging.getLogger("vllm").addHandler(caplog.handler)
    others = [Family(name, None, "") for name in ToolParserManager.list_registered()]
    others += [Family("hermes", name, "") for name in ReasoningParserManager.list_registered()]
    tried = 0
    try:
        for family in others:
            try:
                start(family)
            except Exception:
                continue  # It needs its own model's tokenizer.
            if family.harmony or family.reasoning_parser == "openai_gptoss":
                continue
            tried += 1
            got = read(family, "Plain words.")
            assert (got.thought + got.text).endswith("Plain words."), family
            for written in FAMILIES:
                read(family, written.broken({"city": "secret"}))
    finally:
        logging.getLogger("vllm").removeHandler(caplog.handler)

    assert tried > 60
    assert "secret" not in caplog.text and "Traceback" not in caplog.text
