"""Ends a sequence from the frontend, where its text is known."""

import weakref
from typing import Any

from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

from galley.server.core.types import Json
from galley.server.engine.base.patching import patch
from galley.server.engine.serving.output.repetition import Detector
from galley.server.engine.serving.parsing.reply import Reply


class _Loop(str):
    """Its own type, so that no stop string of a client's is mistaken for it."""


LOOP = _Loop("repetition_detected")


def watch(state: Any, request: Any, parsed: Reply | None, repetition: Json | None) -> None:
    """`state` is vLLM's RequestState for `request`, an EngineCoreRequest, before any output."""
    if parsed is not None:
        _read(state, request, parsed)
    if repetition and repetition.get("max_pattern_size"):
        _watch_for_loops(state, repetition)


def _read(state: Any, request: Any, parsed: Reply) -> None:
    """The reading takes over the stop strings, since only it knows which text is the answer."""
    feed = parsed.follow(state.request_index, request.prompt_token_ids, request.sampling_params)
    # A reference cycle would keep the request in memory until the next collection.
    detokenizer: BaseIncrementalDetokenizer = weakref.proxy(state.detokenizer)
    queue = state.queue
    patch(detokenizer, "stop", [])
    patch(detokenizer, "stop_buffer_length", 0)
    update = type(state.detokenizer).update

    def read(token_ids: list[int], stopped: bool) -> str | None:
        for number, token_id in enumerate(token_ids, 1):
            length = len(detokenizer.output_text)
            update(detokenizer, [token_id], stopped and number == len(token_ids))
            try:
                stop: str | None = feed(token_id, detokenizer.output_text[length:])
            except Exception as failure:
                # Raised here, it would end the output loop and with it every request.
                queue.put(failure)
                return None
            if stop is not None:
                return stop
        return None

    patch(detokenizer, "update", read)


def _watch_for_loops(state: Any, settings: Json) -> None:
    """A loop is reported as a stop string, so that vLLM ends, frees and counts the request."""
    detector = Detector(**settings)
    detokenizer: BaseIncrementalDetokenizer = state.detokenizer

    def watched(token_ids: list[int], stopped: bool) -> str | None:
        # A step with drafts may pass a check. vLLM drops the tokens that are not read here.
        due = detector.tokens_to_check
        now, rest = token_ids[:due], token_ids[due:]
        ends = stopped and not rest
        stop: str | None = update(now, ends)
        if stop is None and not ends and detector.feed(now):
            return LOOP
        return watched(rest, stopped) if rest and stop is None else stop

    update = patch(detokenizer, "update", watched)
