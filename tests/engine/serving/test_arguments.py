"""A call's arguments, as models really write them."""

import json

import pytest

from tests.engine.serving.formats import (
    BY_NAME,
    CALLS,
)
from tests.engine.serving.reader import ARGUMENTS, HERMES, QWEN, WEATHER, each_family, read

DSML = '<｜DSML｜invoke name="weather"><｜DSML｜parameter name="%s">%s</｜DSML｜parameter>'


@pytest.mark.parametrize(
    ("name", "markup"),
    [
        ("hermes+qwen3", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>'),
        ("hermes+qwen3", f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS}}}\n'),
        ("hermes+qwen3", HERMES.wrap([("weather", json.dumps(ARGUMENTS))])),
        (
            "llama3_json",
            f'<|python_tag|>{{"type": "function", "name": "weather", "arguments": {ARGUMENTS}}}',
        ),
        ("mistral+mistral", f"[TOOL_CALLS]weather{ARGUMENTS}"),
        (
            "mistral+[ARGS]",
            f'[TOOL_CALLS]{{"name": "weather", "arguments": {ARGUMENTS}, "id": "1"}}',
        ),
        (
            "qwen3_coder+qwen3",
            "<function=weather><parameter=city>\nRome\n<parameter=days>3</parameter></function>",
        ),
        (
            "minimax_m2+minimax_m2",
            "<invoke name=weather><parameter name='city'>Rome</parameter>"
            "<parameter name=days>3</parameter></invoke>",
        ),
        ("gemma4+gemma4", "<|tool_call>:weather(city: Rome, days: 3)<tool_call|>"),
        ("deepseek_v4+deepseek_v4", DSML % ("arguments", ARGUMENTS) + "</｜DSML｜tool_calls>"),
        (
            "deepseek_v3+deepseek_r1",
            BY_NAME["deepseek_v3+deepseek_r1"].wrap([("weather", ARGUMENTS.replace(" ", "\n"))]),
        ),
        ("openai+openai_gptoss", f" to=functions.weather<|channel|>analysis<|message|>{ARGUMENTS}"),
    ],
)
def test_a_models_small_slips_are_understood(name, markup):
    got = read(BY_NAME[name], BY_NAME[name].reply("Hm", (markup,)))

    assert (got.text, got.calls) == ("", WEATHER)


def test_a_forced_call_in_mistrals_older_format_has_no_marker():
    markup = f'[{{"name": "weather", "arguments": {ARGUMENTS}}}]'
    family = BY_NAME["mistral+[ARGS]"]

    assert read(family, markup, tool_choice="required").calls == WEATHER
    assert read(family, markup).text == markup


@pytest.mark.parametrize(
    "arguments",
    [
        *('{"a": oops}', '{"a": 1,}', '{"a": NaN}', '{"a": 01}', "{'a': 1}", '{"a": "\n"}', "[1]"),
        *('{"a": "\\ud800"}', '{"a": "\\x"}', '{"a": 1}}', '{"a": 1', '"{"', "null", ""),
        '{"a": ' + "[" * 110,
    ],
)
def test_arguments_must_be_a_json_object(arguments):
    markup = HERMES.wrap([("weather", arguments)])
    got = read(HERMES, HERMES.reply("Hm", (markup,), CALLS[:1]))

    assert (got.text, got.calls) == (markup, CALLS[:1])


@pytest.mark.parametrize("rest", ["\n", "</parameter>oops<parameter=days>1</parameter>"])
def test_a_value_that_is_not_closed_well_swallows_nothing(rest):
    markup = QWEN.wrap([("weather", f"<parameter=city>\nRome{rest}")])
    got = read(QWEN, QWEN.reply("Hm", (markup,), " And: ", CALLS[:1]))

    assert (got.text, got.calls) == (markup + " And: ", CALLS[:1])


@each_family
def test_an_argument_may_quote_whole_calls(family):
    quoted = family.calls(WEATHER * 2)
    calls = [("clock", {"city": f"Write {quoted} for both.", "days": 1})]
    if family.tool_parser == "gemma4":  # Its quote mark has no escape.
        calls[0][1]["city"] = family.calls([("weather", {"days": 1})])

    assert read(family, family.reply("Hm", calls)).calls == calls


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("'it's, \"so\")'", 'it\'s, "so")'),
        (
            r"'a\nb\\ \' \d \x41\u00e9\ud83d\ude42\U0001f642 C:\users'",
            "a\nb\\ ' \\d Aé🙂🙂 C:\\users",
        ),
        (
            "[(1, -2.5e3), {'a': None, \"b\": true}, False,]",
            [[1, -2500], {"a": None, "b": True}, False],
        ),
    ],
)
def test_pythons_literals_become_json(written, value):
    family = BY_NAME["lfm2+qwen3"]
    markup = family.wrap([("weather", f"city={written}, days=1")])

    assert read(family, family.reply("Hm", (markup,))).calls == [
        ("weather", {"city": value, "days": 1})
    ]


@pytest.mark.parametrize("written", ["open('x')", "1 + 1", "NaN", "'\\ud800'", "{1}", "[" * 200])
def test_any_other_python_is_text(written):
    family = BY_NAME["lfm2+qwen3"]
    got = read(family, family.reply("Hm", (family.wrap([("weather", f"city={written}")]),)))

    assert got.calls == [] and written in got.text


def test_a_list_that_is_printed_as_in_python_is_a_list_only_where_the_schema_says_so():
    plan = [{"at": "noon", "late": True}]
    markup = QWEN.calls([("clock", {"plan": str(plan), "city": str(plan)})])

    assert read(QWEN, QWEN.reply("Hm", (markup,))).calls == [
        ("clock", {"plan": plan, "city": str(plan)})
    ]


def test_other_json_is_text_to_llama():
    text = 'See {"name": "Bob", "parameters": {}}, {"name": "weather"} and {"type": "object"}.'

    assert read(BY_NAME["llama3_json"], text).text == text
