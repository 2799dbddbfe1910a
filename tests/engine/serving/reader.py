"""Feeds a model's text to the reading, token by token, with no server."""

import functools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
from tokenizers.decoders import DecodeStream
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.hf import get_cached_tokenizer

from galley.server.engine.serving.parsing.choice import Parsers
from galley.server.engine.serving.parsing.reply import Reply
from tests.engine.serving.formats import (
    BY_NAME,
    FAMILIES,
    RARER,
    TOOLS,
    tokenizer,
)

each_family = pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(f, marks=pytest.mark.full) for f in RARER)], ids=str
)
HERMES, QWEN = BY_NAME["hermes+qwen3"], BY_NAME["qwen3_coder+qwen3"]
WEATHER = [("weather", {"city": "Rome", "days": 3})]
ARGUMENTS = json.dumps(WEATHER[0][1])


@functools.cache
def setup(family):
    words = get_cached_tokenizer(tokenizer(family.without))
    names = family.tool_parser, family.reasoning_parser
    stock_class = ParserManager.get_parser(*names, True, is_harmony=family.harmony)
    return words, stock_class, Parsers(words, *names)


def start(family, prompt="Hi", thinking=True, **fields):
    words, stock_class, parsers = setup(family)
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    request = ChatCompletionRequest(messages=[], **{"tools": tools} | fields)
    switches = {"thinking": thinking, "enable_thinking": thinking, "reasoning_effort": "high"}
    make = functools.partial(stock_class, words, request.tools, chat_template_kwargs=switches)
    with mock.patch.object(stock_class, "_apply_structural_tag", lambda _, request: request):
        make().adjust_request(request)
    return words, request, make, Reply(parsers, request, make), words.encode(prompt)


def read(family, text, *, cut=None, **fields):
    """`text` may be token ids. With `cut`, the length limit falls after that many tokens."""
    words, request, _, reply, prompt = start(family, **fields)
    params = SamplingParams(
        stop=request.stop,
        min_tokens=request.min_tokens,
        max_tokens=None,
        include_stop_str_in_output=request.include_stop_str_in_output,
    )
    feed = reply.follow(0, prompt, params)
    stream, early = DecodeStream(skip_special_tokens=request.skip_special_tokens), []
    for token in (words.encode(text) if isinstance(text, str) else text)[:cut]:
        stop = feed(token, stream.step(words._tokenizer, token) or "")
        early += reply.deltas(0)
        if stop:
            break
    output = SimpleNamespace(index=0, finish_reason="length" if cut else "stop", stop_reason=None)
    reply.settle(output)
    parts = reply.readings[0].parts

    def joined(kind):
        return "".join(part.text for part in parts if part.kind == kind)

    return SimpleNamespace(
        thought=joined("reasoning"),
        text=joined("content"),
        calls=[(p.name, json.loads(p.text)) for p in parts if p.kind == "call" and not p.cut],
        cut=[part for part in parts if part.kind == "call" and part.cut],
        parts=parts,
        finish=reply.finish_reason(0),
        stop=output.stop_reason,
        early=early,
        reading=reply.readings[0],
    )
