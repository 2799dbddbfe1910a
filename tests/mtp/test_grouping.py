"""A stream joins up to the unstreamed answer, however many tokens each step brings.

No small model writes these formats, so the tokens are replayed into the real frontend.
"""

import json
import random
from types import SimpleNamespace

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from galley.server.engine.mtp.stepwise import Splitter
from tests import shapes
from tests.scripted import scripted

THOUGHT, TALK = "Zürich or 東京? Ask for both.", "One moment 🙂"
CALLS = [("weather", {"city": "Zürich", "days": 3}), ("clock", {"city": 'To"kyo} 東京'})]
FIELDS = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {"name": name, "parameters": {"type": "object", "properties": FIELDS}} for name, _ in CALLS
]
ASK = [{"role": "user", "content": "Weather and time?"}]
MARKERS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "｜DSML｜")


def each_call(call, argument=None, between="\n"):
    def arguments(values):
        if argument is None:
            return json.dumps(values, ensure_ascii=False)
        return "".join(argument % (key, value) for key, value in values.items())

    return between.join(call % (name, arguments(values)) for name, values in CALLS)


def deepseek(call, between):
    calls = each_call(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", between=between)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def dsml(block):
    calls = each_call(
        '<｜DSML｜invoke name="%s">\n%s</｜DSML｜invoke>',
        '<｜DSML｜parameter name="%s" string="true">%s</｜DSML｜parameter>\n',
    ).replace('"days" string="true"', '"days" string="false"')
    return f"\n\n<｜DSML｜{block}>\n{calls}\n</｜DSML｜{block}>"


FORMATS = {
    "deepseek_v3": deepseek("function<｜tool▁sep｜>%s\n```json\n%s\n```", "\n"),
    "deepseek_v31": deepseek("%s<｜tool▁sep｜>%s", ""),
    "deepseek_v32": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "glm47": each_call(
        "<tool_call>%s%s</tool_call>", "<arg_key>%s</arg_key><arg_value>%s</arg_value>", ""
    ),
    "hermes": each_call('<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'),
    "qwen3_coder": each_call(
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
        "<parameter=%s>\n%s\n</parameter>\n",
    ),
}
# The pairs of parsers in the recipes that name MTP. vLLM's glm45 is its glm47.
PAIRS = [
    ("deepseek_v3", "deepseek_r1"),
    ("deepseek_v31", "deepseek_v3"),
    ("deepseek_v32", "deepseek_v3"),
    ("deepseek_v4", "deepseek_v4"),
    ("glm47", "glm45"),
    ("hermes", "deepseek_r1"),
    ("qwen3_coder", "qwen3"),
]


@pytest.fixture(scope="module")
def tokenizer():
    """Tokens of one to several bytes, some of them part of a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=[shapes.BOS, shapes.EOS, shapes.PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([THOUGHT, *FORMATS.values()], trainer)
    tokenizer.add_tokens([AddedToken(w, normalized=False) for w in (*shapes.CHAT_MARKUP, *MARKERS)])
    return tokenizer


@pytest.fixture(scope="module", params=PAIRS, ids="+".join)
def server(request, tokenizer, tmp_path_factory):
    folder = shapes.write("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    tokenizer.save(str(folder / "tokenizer.json"))
    tool_parser, reasoning_parser = request.param
    flags = ["--tool-call-parser", tool_parser, "--reasoning-parser", reasoning_parser]
    flags += ["--default-chat-template-kwargs", '{"thinking": true}']
    with scripted(folder, *flags) as server:
        server.answer = f"<think>{THOUGHT}</think>{TALK}{FORMATS[tool_parser]}"
        server.core.pause = 0.001
        yield server


def summary(reasoning, content, calls):
    return reasoning, content, [(name, json.loads(text)) for name, text in calls]


def chat(server, stream, **more):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    reply = server.client.chat.completions.create(
        model=server.model, messages=ASK, tools=tools, stream=stream, **more
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    calls = {}
    for part in parts:
        for place, call in enumerate(part.tool_calls or ()):
            joined = calls.setdefault(getattr(call, "index", place), ["", ""])
            joined[0] += call.function.name or ""
            joined[1] += call.function.arguments or ""
    assert choices[-1].finish_reason == "tool_calls"
    reasoning = "".join(getattr(part, "reasoning", None) or "" for part in parts)
    return summary(reasoning, "".join(part.content or "" for part in parts), calls.values())


def chat_with_a_stop_string(server, stream):
    return chat(server, stream, stop=["never written"])


def chat_with_token_ids(server, stream):
    """Served by vLLM's own generator."""
    return chat(server, stream, extra_body={"return_token_ids": True})


def responses(server, stream):
    tools = [{"type": "function", "strict": False, **tool} for tool in TOOLS]
    reply = server.client.responses.create(
        model=server.model, input=ASK, tools=tools, stream=stream
    )
    items = reply.output if not stream else [e.item for e in reply if e.type.endswith("item.done")]

    def text(kind):
        return "".join(part.text for item in items if item.type == kind for part in item.content)

    calls = [(item.name, item.arguments) for item in items if item.type == "function_call"]
    return summary(text("reasoning"), text("message"), calls)


def messages(server, stream):
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]
    fields = {"model": server.model, "messages": ASK, "tools": tools, "max_tokens": 1000}
    with anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**fields).content
    return summary(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, json.dumps(block.input)) for block in blocks if block.type == "tool_use"],
    )


@pytest.mark.parametrize(
    "ask", [chat, chat_with_a_stop_string, chat_with_token_ids, responses, messages]
)
def test_a_stream_joins_up_to_the_whole_answer(server, ask):
    server.say(server.answer, 1000)
    whole = reasoning, content, calls = ask(server, stream=False)
    assert (reasoning, content.rstrip(), calls) == (THOUGHT, TALK, CALLS)
    rng = random.Random(0)
    uneven = iter(lambda: rng.randint(1, 6), None)
    for group in [1, 2, 3, 4, uneven, uneven, 1000] if ask is chat else [4, uneven, 1000]:
        server.say(server.answer, group)
        assert ask(server, stream=True) == whole, f"in groups of {group}"


@given(st.lists(st.tuples(st.text(max_size=6), st.lists(st.integers(0, 370), max_size=4))))
def test_no_text_is_lost_even_if_it_does_not_match_its_tokens(tokenizer, steps):
    splitter = Splitter(_Hashable(decode=tokenizer.decode, all_special_ids=[0, 1, 2]))
    pieces = [piece for step in steps for piece in splitter.feed(*step, finished=False)]
    pieces += splitter.feed("", [], finished=True)
    assert "".join(text for text, _ in pieces) == "".join(text for text, _ in steps)


class _Hashable(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__
