"""Serialises the common reply (one choice, no logprobs) without pydantic objects.

The bytes equal those of vLLM's generators after `conform.chunk`; a test holds them to that.
"""

import time
from typing import Any

import orjson
from vllm.entrypoints.serve.utils.tool_calls_utils import maybe_filter_parallel_tool_calls

from galley.server import conform
from galley.server.call import Json

DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def whole_chat(
    request_id: str, model: str, role: str, result: Any, fingerprint: str | None
) -> Json:
    """An unstreamed reply, with its keys in vLLM's order."""
    output = result.outputs[0]
    prompt, reply = len(result.prompt_token_ids), len(output.token_ids)
    choice = {
        "index": 0,
        "message": {"role": role, "content": output.text, "refusal": None},
        "logprobs": None,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
    }
    return {
        "id": request_id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "system_fingerprint": fingerprint,
        "usage": {
            "prompt_tokens": prompt,
            "total_tokens": prompt + reply,
            "completion_tokens": reply,
        },
    }


class Chunks:
    """Text completions. Every chunk but the last is a fixed prefix, the text, a fixed suffix."""

    kind = "text_completion"

    def __init__(self, request_id: str, model: str, created: int | None = None) -> None:
        created = int(time.time()) if created is None else created
        self.head = {"id": request_id, "object": self.kind, "created": created, "model": model}
        self.tokens = 0
        self._prefix, _, self._suffix = self._event(self._choice("\0")).rpartition(b'"\\u0000"')

    def first(self, prompt_token_ids: list[int] | None) -> bytes:
        return b""

    def render(self, text: str, token_ids: list[int]) -> bytes:
        self.tokens += len(token_ids)
        return b"%b%b%b" % (self._prefix, orjson.dumps(text), self._suffix) if text else b""

    def last(self, output: Any, fingerprint: str | None) -> bytes:
        self.tokens += len(output.token_ids)
        ending = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        return self._event(self._last_choice(output, ending), fingerprint)

    def details(self) -> Json | None:
        return None

    def _choice(self, text: str) -> Json:
        return {"index": 0, "text": text, "logprobs": None, "finish_reason": None}

    def _last_choice(self, output: Any, ending: Json) -> Json:
        return self._choice(output.text) | ending

    def _event(self, choice: Json, fingerprint: str | None = None) -> bytes:
        tail = {"system_fingerprint": fingerprint} if fingerprint else {}
        return event(self.head | {"choices": [choice]} | tail)


class ChatChunks(Chunks):
    """Chat, where no parser has anything to find."""

    kind = "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, role: str) -> None:
        super().__init__(request_id, model)
        self._role = role

    def first(self, prompt_token_ids: list[int] | None) -> bytes:
        return self._event(self._with({"role": self._role, "content": ""}))

    def _choice(self, text: str) -> Json:
        return self._with({"content": text} if text else {})

    def _with(self, delta: Json) -> Json:
        return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}


class ParsedChatChunks(ChatChunks):
    """Chat through a reasoning or tool parser."""

    def __init__(self, request_id: str, model: str, role: str, request: Any, parser: Any) -> None:
        super().__init__(request_id, model, role)
        self._request = request
        self._parser = parser
        self._prompt: list[int] | None = None
        self._token_ids: list[int] = []
        self._called_tools = False
        self._open, _, self._close = self._event(self._with({})).rpartition(b"{}")

    def first(self, prompt_token_ids: list[int] | None) -> bytes:
        self._prompt = prompt_token_ids
        return super().first(prompt_token_ids)

    def render(self, text: str, token_ids: list[int]) -> bytes:
        self.tokens += len(token_ids)
        if not self.tokens:
            return b""
        delta = self._parse(text, token_ids, finished=False)
        return b"%b%b%b" % (self._open, orjson.dumps(delta), self._close) if delta else b""

    def details(self) -> Json | None:
        if self._parser.reasoning_parser is None:
            return None
        return {"reasoning_tokens": self._parser.count_reasoning_tokens(tuple(self._token_ids))}

    def _last_choice(self, output: Any, ending: Json) -> Json:
        choice = self._with(self._parse(output.text, output.token_ids, finished=True)) | ending
        named = hasattr(self._request.tool_choice, "function")
        if self._called_tools and not named and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _parse(self, text: str, token_ids: list[int], *, finished: bool) -> Json:
        self._token_ids += token_ids
        message = self._parser.parse_delta(
            delta_text=text,
            delta_token_ids=list(token_ids),
            request=self._request,
            prompt_token_ids=self._prompt,
            finished=finished,
        )
        if message is None:
            return {}
        if message.tool_calls:
            self._called_tools = True
            message = maybe_filter_parallel_tool_calls(message, self._request)
            return conform.delta(message.model_dump(exclude_unset=True))
        fields = {"role": message.role, "content": message.content, "reasoning": message.reasoning}
        return conform.delta(fields)
