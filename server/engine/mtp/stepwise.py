"""Shows a streaming parser one token at a time, however many a step brought.

With MTP a step brings up to k + 1 tokens. Several of vLLM's parsers, DeepSeek's among them, expect
one, and would drop a call's arguments or leak `<think>`. A request's stop strings also make the
text lag behind its tokens; here the two are brought together again.
"""

import functools
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.openai.responses import serving, streaming_events

_HALF_A_CHARACTER = "\ufffd"
_MOST_BYTES = 4

Piece = tuple[str, list[int]]


@functools.cache
def token_by_token(parser_class: Any) -> Any:
    """A subclass of one of vLLM's composed parsers; None stays None."""
    if parser_class is None:
        return None
    serving.split_delta = _in_order

    class Stepwise(parser_class):
        def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(tokenizer, *args, **kwargs)
            self._splitter = Splitter(tokenizer)
            self._blank: str | None = None  # what has come since a call, if it is all blank

        def parse_delta(
            self,
            delta_text: str,
            delta_token_ids: list[int],
            *args: Any,
            finished: bool,
            **kwargs: Any,
        ) -> Any:
            pieces = [*self._splitter.feed(delta_text, delta_token_ids, finished=finished)]
            whole = None
            for number, (text, ids) in enumerate(pieces, 1):
                last = finished and number == len(pieces)
                if delta := super().parse_delta(text, ids, *args, finished=last, **kwargs):
                    self._hold_blank(delta)
                    whole = delta if whole is None else _join(whole, delta)
            return whole

        def _hold_blank(self, delta: Any) -> None:
            """The line break between two calls is no part of an unstreamed answer."""
            if self._blank is not None and delta.content:
                text = self._blank + delta.content
                self._blank, delta.content = (None, text) if text.strip() else (text, None)
            if delta.tool_calls:
                self._blank = ""

    return Stepwise


class Splitter:
    """Pairs each token with its own text. All text comes out, in order, whatever the tokens are."""

    def __init__(self, tokenizer: Any) -> None:
        self._spell = functools.partial(_spelling, tokenizer)
        self._tokenizer = tokenizer
        self._text = ""
        self._ids: list[int] = []

    def feed(self, text: str, ids: list[int], *, finished: bool) -> Iterator[Piece]:
        self._text += text
        self._ids += ids
        while self._ids:
            count, word = self._next_word()
            # SentencePiece spells a lone token without its leading space.
            forms = (word, f" {word}")
            if found := next((form for form in forms if self._text.startswith(form)), None):
                yield self._take(len(found), count)
            elif any(form.startswith(self._text) for form in forms):
                break  # Its text is still to come, or was cut off by a stop string.
            elif not word or self._ids[0] in self._tokenizer.all_special_ids:
                yield self._take(0, 1)
            else:
                yield self._take(len(self._text), len(self._ids))
        if finished or (self._text and not self._ids):
            yield self._take(len(self._text), 1)

    def _next_word(self) -> tuple[int, str]:
        """A character may be spread over several tokens."""
        count, word = 1, self._spell((self._ids[0],))
        while word.endswith(_HALF_A_CHARACTER) and count < min(len(self._ids), _MOST_BYTES):
            count += 1
            word = self._spell(tuple(self._ids[:count]))
        return count, word

    def _take(self, characters: int, tokens: int) -> Piece:
        piece = self._text[:characters], self._ids[:tokens]
        self._text, self._ids = self._text[characters:], self._ids[tokens:]
        return piece


@functools.lru_cache(maxsize=1 << 16)
def _spelling(tokenizer: Any, ids: tuple[int, ...]) -> str:
    text: str = tokenizer.decode(list(ids), skip_special_tokens=False)
    return text


def _in_order(delta: Any) -> list[Any]:
    """For Responses: the rest of an open call goes first, since any text would close the call."""

    def starts_anew(part: Any) -> bool:
        function = part.tool_calls[0].function if part.tool_calls else None
        return function is None or bool(function.name)

    return sorted(streaming_events.split_delta(delta), key=starts_anew)


def _join(whole: Any, delta: Any) -> Any:
    """Two DeltaMessages as one, with one entry for each call."""
    for field in ("reasoning", "content"):
        if more := getattr(delta, field):
            setattr(whole, field, (getattr(whole, field) or "") + more)
    for call in delta.tool_calls or ():
        begun = whole.tool_calls[-1] if whole.tool_calls else None
        if begun is None or begun.index != call.index or begun.function is None:
            whole.tool_calls = [*(whole.tool_calls or ()), call]
        elif call.function is not None:
            for field in ("name", "arguments"):
                if more := getattr(call.function, field):
                    setattr(begun.function, field, (getattr(begun.function, field) or "") + more)
    return whole
