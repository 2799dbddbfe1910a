"""One request's use of the engine, from its submission to its last token."""

import asyncio
import copy
import functools
from collections.abc import AsyncGenerator
from typing import Any, Self, cast

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.output_processor import RequestState

from galley.server.core import metrics
from galley.server.core.admission import TICKET
from galley.server.core.custom_tools import GRAMMAR
from galley.server.core.errors import IMAGE_CACHE_MISS, ApiError, invalid
from galley.server.core.request import ApiRequest
from galley.server.engine.base.patching import patch
from galley.server.engine.features.drafts import references
from galley.server.engine.features.grammars.frontend import as_api_error
from galley.server.engine.serving import errors, threads
from galley.server.engine.serving.client import Engine
from galley.server.engine.serving.output import decoding, logprobs, stopping
from galley.server.engine.serving.output.chunks import Chunks
from galley.server.engine.serving.parsing.choice import Parsers
from galley.server.engine.serving.parsing.reply import Reply


class Generation:
    """vLLM's handler calls it in place of the engine."""

    def __init__(self, engine: Engine, request: ApiRequest, defer_logprobs: bool = False) -> None:
        self.request = request
        self.logprobs = logprobs.Deferred(in_place=not defer_logprobs)
        # Set by the handler: the parser of the output, and on the fast path its serialiser.
        self.parsed: Reply | None = None
        self.chunks: Chunks | None = None
        self.parsers: Parsers | None = None
        # Accepted and rejected draft tokens.
        self.drafts: tuple[int, int] | None = None
        # vLLM's generators catch errors, so the first is kept here.
        self.error: ApiError | None = None
        self._engine = engine
        self._grammar_check: asyncio.Task[None] | None = None
        self._waiting = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def fail(self, error: Exception) -> ApiError:
        self.error = self.error or errors.translate(error, self.request.prompt_field)
        return self.error

    async def generate(
        self, prompt: Any, params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        engine, stream = self._engine, self.request.stream
        queue, finished = None, False
        try:
            await self._check(prompt, params)
            if params.structured_outputs is not None and self._may_answer_at_once(prompt):
                options["reasoning_ended"] = True
            params = await self._with_reference(params)
            queue = await engine.submit(request_id, prompt, params, self._watch, **options)
            if stream is not None:
                stream.start_keep_alives()
            while not finished:
                if (output := queue.get_nowait()) is None:
                    self._waiting = True
                    output = await queue.get()
                    self._waiting = False
                finished = output.finished
                self._count_drafts(output)
                if output.outputs[0].finish_reason == "error" and engine.lost_image(prompt):
                    message = "The engine no longer had an image of this request. Send it again."
                    retry = {"Retry-After": "1"}
                    raise ApiError(503, message, code=IMAGE_CACHE_MISS, headers=retry)
                _check_finish(output, constrained=params.structured_outputs is not None)
                if stream is not None:
                    stream.engine_answered = True
                yield output
        except Exception as error:
            raise self.fail(error) from None
        finally:
            if queue is not None and not finished and not engine.errored:
                await engine.abort(queue.request_id, internal=True)

    async def _with_reference(self, params: SamplingParams) -> SamplingParams:
        engine, request = self._engine, self.request
        if not (request.reference and engine.takes_references):
            return params
        tokenizer, model = engine.renderer.tokenizer, engine.model_config
        encoded = await threads.run(references.encode, request.reference, tokenizer, model)
        return references.attach(params, encoded, counted=request.predicted)

    def _may_answer_at_once(self, prompt: Any) -> bool:
        ids, chat = prompt.get("prompt_token_ids") or [], self.request.prompt_field != "prompt"
        return self.parsers is not None and self.parsers.may_answer_at_once(ids, chat=chat)

    async def _check(self, prompt: Any, params: SamplingParams) -> None:
        if (ticket := TICKET.get()) is not None and ticket.sequences > 1:
            # vLLM would start all of a request's prompts in one turn of the event loop.
            async with ticket.lock:
                await asyncio.sleep(0)
        self._engine.check(params)
        if self.request.has_tool_grammar:
            tag = params.structured_outputs and params.structured_outputs.structural_tag
            if GRAMMAR not in (tag or ""):
                message = "This model's tool calls cannot be held to a grammar. Leave `format` out."
                raise invalid(message, param="tools", code="unsupported_parameter")
        if params.structured_outputs is not None:
            if self._grammar_check is None:  # Once for all the prompts.
                self._grammar_check = asyncio.create_task(
                    self._engine.check_grammar(prompt, params)
                )
            await self._grammar_check

    def _watch(self, state: RequestState, request: Any) -> None:
        decoding.bound_cost(state.detokenizer, request.prompt_token_ids)
        logprobs.pack(state, self.logprobs, self._engine.renderer.tokenizer)
        stopping.watch(state, request, self.parsed, self.request.repetition)
        if self.chunks is not None and state.stream_interval == 1:
            patch(state, "make_request_output", functools.partial(self._on_tokens, state))

    def _on_tokens(
        self,
        state: RequestState,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        """The fast path: from vLLM's output loop straight to the socket, with no task wake-up.

        It is taken only while `generate` waits on an empty queue, when all earlier chunks have
        been sent. The first and last tokens, and those for a slow client, go through the queue.
        """
        stream, chunks = self.request.stream, self.chunks
        if finish_reason is None and self._waiting and chunks and stream and stream.has_room():
            try:
                text = state.detokenizer.get_next_output_text(False, True)
                stream.write(chunks.render(text, new_token_ids))
            except Exception as failure:
                # Raised here, it would end the output loop and with it every request.
                self._waiting = False
                state.queue.put(failure)
            return None
        self._waiting = False
        if finish_reason is not None:
            del state.make_request_output  # a reference cycle
        stock = RequestState.make_request_output
        return stock(state, new_token_ids, pooling_output, finish_reason, *rest, **more)

    def _count_drafts(self, output: RequestOutput) -> None:
        for sequence in output.outputs:
            if counts := sequence.spec_decode_metrics:  # Only a finished sequence has them.
                hits = sum(n * steps for n, steps in enumerate(counts.histogram))
                accepted, rejected = self.drafts or (0, 0)
                self.drafts = accepted + hits, rejected + max(counts.num_draft_tokens - hits, 0)


class PerRequest:
    """For vLLM's handlers, which pass nothing of ours along. Each request gets a shallow copy."""

    generation: Generation
    shared: Self
    parsers: Parsers

    def bound_to(self, generation: Generation) -> Self:
        handler = copy.copy(self)
        handler.generation, handler.shared = generation, self
        generation.parsers = self.parsers
        patch(cast(GenerateBaseServing, handler), "engine_client", generation)
        return handler


def _check_finish(output: RequestOutput, *, constrained: bool) -> None:
    """Raise, or leave only the finish reasons that OpenAI has."""
    for sequence in output.outputs:
        if sequence.stop_reason is stopping.LOOP:
            sequence.finish_reason, sequence.stop_reason = "length", str(stopping.LOOP)
            metrics.OCR_LOOPS.inc()
        elif sequence.finish_reason == "abort":
            raise errors.engine_down("The engine dropped this request.")
        elif sequence.finish_reason == "error" and isinstance(sequence.stop_reason, str):
            raise as_api_error(*sequence.stop_reason.split(": ", 1))
        elif sequence.finish_reason == "error" and constrained:
            raise invalid(
                "The output's schema or grammar left no token to sample. "
                "Check it, and any bad_words, stop_token_ids or min_tokens beside it.",
                code="schema_unsatisfiable",
            )
        elif sequence.finish_reason == "error":
            message = "The engine failed on this request; the server's log has the cause."
            raise ApiError(500, message, code="internal_error")
