"""What is read from each family's output. test_agreement.py follows it out to the clients."""

import json
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from galley.server.engine.serving.parsing import cursor, formats
from galley.server.engine.serving.parsing.reading import HELD_ARGUMENTS, is_object
from tests.engine.serving.formats import (
    BY_NAME,
    CALLS,
    FAMILIES,
    LONG,
    TALK,
    THOUGHT,
    tokenizer,
)
from tests.engine.serving.reader import HERMES, WEATHER, each_family, read, start


def test_every_parser_that_galley_chooses_is_tested_and_has_a_format():
    lines = (
        line.partition("#")[0].strip().split(": ")
        for file in Path("recipes/models").glob("*.yaml")
        for line in file.read_text().splitlines()
    )
    named = {line[1] for line in lines if line[0].endswith("_parser") and " " not in line[1]}
    tested = {formats.FORMATS.get(family.tool_parser) for family in BY_NAME.values()}

    assert len(named) > 10
    assert named - {*formats.FORMATS, *formats.THOUGHTS} == {"openai", "openai_gptoss", "kimi_k3"}
    assert {*formats.FORMATS.values()} <= tested


@each_family
def test_a_well_formed_reply_is_read_as_vllm_reads_it(family):
    calls = [*CALLS, LONG, ("clock", {})]
    got = read(family, text := family.reply(THOUGHT, TALK, calls))
    assert (got.text, got.calls, got.finish) == (TALK, calls, "tool_calls")
    if family.tool_parser in ("dots", "gigachat3", "internlm", "lfm2", "llama4_pythonic"):
        # vLLM's parser trims values, or reads only one call, or none after text.
        got = read(family, text := family.reply(THOUGHT, calls := CALLS[:1]))
    words, request, make, _, _ = start(family)
    ids = words.encode(text)
    if family.harmony:
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        ids = get_encoding().encode(text, allowed_special="all")
    thought, _, theirs = make().parse(text, request, True, ids)

    assert got.thought == (thought or "") == (THOUGHT if family.reasoning_parser else "")
    assert got.calls == [(call.name, json.loads(call.arguments)) for call in theirs]
    ids = [part.id for part in got.parts if part.kind == "call"]
    assert len(set(ids)) == len(calls)
    if family in FAMILIES:  # Mistral's and Kimi's have their own forms.
        assert len(ids[0]) == len(theirs[0].id or ids[1])


@each_family
@pytest.mark.parametrize(
    "form", ["Use the `%s` tag. That is all.", "It begins with %s", "%s is it"]
)
def test_a_mention_of_a_marker_is_text(family, form):
    mention = form % family.marker
    thought = mention if family.reasoning_parser else ""
    alone = read(family, family.reply(mention, mention))
    between = read(family, family.reply(mention, f"{mention}. ", CALLS[:1], f" {mention}"))

    assert (alone.thought, alone.text, alone.calls, alone.finish) == (thought, mention, [], "stop")
    assert (between.text.replace("\n", ""), between.calls) == (f"{mention}.  {mention}", CALLS[:1])


@each_family
def test_a_mention_is_sent_before_the_reply_ends(family):
    mention = f"Use the `{family.marker}` tag. That is all."
    got = read(family, family.reply("Hm", mention))

    assert "".join(delta.get("content", "") for delta in got.early) == mention


@each_family
def test_an_argument_may_mention_markers(family):
    closer = family.call.rpartition("%s")[2]
    calls = [
        ("weather", {"city": f"{family.marker} opens, {closer} ends, </think> too", "days": 1})
    ]

    assert read(family, family.reply("Hm", calls)).calls == calls


@each_family
def test_a_cut_at_any_token_shows_no_markup_and_no_finished_call(family):
    calls = [CALLS[0], ("clock", {"city": "Far " * 36, "days": 1})]
    ids = tokenizer(family.without).encode(
        family.reply("Hm?", "So.", calls) + "<|call|>" * family.harmony
    )
    whole = [part.text for part in read(family, ids).parts]
    for count in range(1, len(ids) + 1):
        got = read(family, ids, cut=count)
        *earlier, last = [part.text for part in got.parts] or [""]

        assert got.finish == "length"
        assert earlier == whole[: len(earlier)] and whole[len(earlier)].startswith(last)
        assert [part.cut for part in got.parts] == [False] * len(earlier) + [True] * bool(got.parts)
        assert not is_object(last) or last == whole[len(earlier)]
    assert [*earlier, last] == whole


@each_family
def test_long_arguments_are_sent_as_they_are_written(family):
    ids = tokenizer(family.without).encode(family.reply("Hm", [LONG]))
    deltas = [call for d in read(family, ids).early for call in d.get("tool_calls", ())]

    assert HELD_ARGUMENTS < len(deltas[0]["function"]["arguments"]) < HELD_ARGUMENTS + 16
    assert max(len(delta["function"]["arguments"]) for delta in deltas[1:]) < 16


@each_family
def test_a_broken_call_is_text(family):
    short, long = family.broken({"days": 1}), family.broken(LONG[1])
    for markup, finish in ((short, "stop"), (long, "length")):
        got = read(family, family.reply("Hm", (markup,)))
        written = "to=weather " + markup.partition("<|message|>")[2] if family.harmony else markup

        assert (got.text, got.calls, got.finish) == (written, [], finish)
    assert got.stop == "invalid_tool_call"
    assert [is_object(part.text) for part in got.cut] == [False]


@each_family
def test_a_call_that_the_model_leaves_unfinished_is_text(family):
    markup = family.calls(CALLS[:1]).partition("days")[0]
    got = read(family, family.reply("Hm", (markup,)))

    assert (got.calls, got.finish) == ([], "stop")
    assert got.text.endswith(markup.rpartition("<|message|>")[2])


@each_family
@pytest.mark.parametrize("fields", [{}, {"tool_choice": "none"}])
def test_only_a_tool_on_offer_is_called(family, fields):
    name = "weather" if fields else "example"
    got = read(family, family.reply("Hm", [(name, {"city": "Rome"})]), **fields)

    assert (got.calls, got.finish) == ([], "stop")
    assert name in got.text and "Rome" in got.text


@each_family
def test_damaged_output_loses_no_word_and_gives_only_calls_that_can_run(family):
    rng, words = random.Random(0), tokenizer(family.without)
    for _ in range(60):
        calls = [(name, {"city": f"§{n}§", "days": n}) for n, (name, _) in enumerate(CALLS)]
        ids = words.encode(family.reply("§2§", "§3§", calls, "§4§"))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(ids))
            ids[at : at + rng.randint(0, 2)] = rng.choices(ids, k=rng.randint(0, 2))
        got = read(family, ids)
        said = "".join(part.name + part.text for part in got.parts if not part.cut)
        written = words.decode(ids)

        assert all(name in ("weather", "clock") for name, _ in got.calls)
        if not family.harmony:  # Its headers are no part of any message.
            assert said.count("§") == written.count("§"), written


@pytest.mark.parametrize("family", [f for f in FAMILIES if f.reasoning_parser], ids=str)
def test_the_thought_is_found_and_counted_whoever_opens_it(family):
    opener = family.think.partition("%s")[0]
    text, count = family.reply("1 2 3", "Hi"), len(tokenizer().encode("1 2 3"))
    replies = [read(family, text), read(family, text, prompt=family.reply("Old", "Hello"))]
    if family.tool_parser not in ("mistral", "openai"):
        replies.append(read(family, text.removeprefix(opener), prompt=opener))

    for got in replies:
        assert (got.thought, got.text) == ("1 2 3", "Hi")
    assert replies[-1].reading.thought_tokens == count


def test_a_marker_of_the_thought_is_text_where_it_is_only_quoted():
    words = tokenizer()
    spelled = [token for letter in "a </think> b" for token in words.encode(letter)]
    got = read(HERMES, spelled + words.encode("</think>Write <think> and </think>."))

    assert (got.thought, got.text) == ("a </think> b", "Write <think> and </think>.")


def test_a_call_ends_the_thought_only_where_vllms_parser_says_so():
    text = f"<think>Hm{HERMES.calls(WEATHER)}</think>"
    qwen, r1 = read(HERMES, text), read(BY_NAME["hermes+deepseek_r1"], text)

    assert (qwen.thought, qwen.text, qwen.calls) == ("Hm", "", WEATHER)
    assert (r1.thought, r1.calls) == ("Hm" + HERMES.calls(WEATHER), [])


def test_harmony_without_a_header_is_text():
    assert read(BY_NAME["openai+openai_gptoss"], "Just text.").text == "Just text."


@each_family
def test_no_text_is_scanned_twice_whatever_the_model_writes(family):
    """Counts the characters that the patterns are shown, so it needs no clock."""
    begun = family.calls([("weather", {"city": "§"})]).partition("§")[0]
    pieces = [family.marker, begun, family.calls(WEATHER), " " * 50, "[", "a", begun[-20:]]
    compiled, shown = cursor._compiled, []

    def counted(pattern):
        def count(method):
            return lambda text, **more: shown.append(len(text)) or method(text, **more)

        real = compiled(pattern)
        return SimpleNamespace(match=count(real.match), search=count(real.search))

    with mock.patch.object(cursor, "_compiled", counted):
        for before in (family.marker, begun, begun.partition("city")[0], begun.partition("her")[0]):
            for piece in pieces:
                read(family, family.reply("", (before + piece * (1500 // len(piece)),)))

    assert 0 < max(shown) < 400
