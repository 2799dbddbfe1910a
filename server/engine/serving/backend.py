"""The engine as the routes see it: plain JSON in, plain JSON or a stream of bytes out."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any, cast

import orjson
import vllm
from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.openai.chat_completion.protocol import (
    BatchChatCompletionRequest,
    ChatCompletionRequest,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from galley.server.core.errors import invalid
from galley.server.core.limits import EngineFacts
from galley.server.core.request import ApiRequest
from galley.server.core.types import Events, Json
from galley.server.engine.base.launch import Launch
from galley.server.engine.serving import pacing, reply_budget, responses, threads
from galley.server.engine.serving.client import Engine
from galley.server.engine.serving.endpoint import Endpoint as Endpoint
from galley.server.engine.serving.endpoint import call
from galley.server.engine.serving.generation import Generation
from galley.server.engine.serving.handlers import Chat, Completion
from galley.server.engine.serving.output import normalize
from galley.server.engine.serving.pooling.endpoints import Pooling
from galley.server.engine.serving.prompts import ocr, truncation
from galley.server.engine.serving.prompts.responses import prepare_responses
from galley.server.engine.serving.wiring import Handlers

_ARRAY_SLICE = 1 << 16


class Backend:
    version: str = vllm.__version__

    def __init__(self, launch: Launch, engine: Engine) -> None:
        self.launch = launch
        self.engine = engine
        self.facts = _facts(launch, engine)
        self.on_gpu: bool = engine.vllm_config.device_config.device_type != "cpu"
        engines: int = launch.args.data_parallel_size
        self.max_sequences: int = engines * engine.vllm_config.scheduler_config.max_num_seqs
        self.handlers = Handlers(launch, engine, self.facts)
        self.model_names = self.handlers.names
        self.can_chat = self.handlers.renderer.can_chat
        self.takes_references = self.facts.takes_references

        self.chat = Endpoint(self._chat, (ChatCompletionRequest,))
        self.chat_batch = Endpoint(self._chat_batch, (BatchChatCompletionRequest,))
        self.input_tokens = Endpoint(self._input_tokens, (ResponsesRequest,))
        self.completion = Endpoint(self._completion, (CompletionRequest,))
        self.responses = Endpoint(self._responses, (ResponsesRequest,))
        self.messages = Endpoint(self._messages, (AnthropicMessagesRequest,))
        self.count_tokens = Endpoint(self._count_tokens, (AnthropicCountTokensRequest,))
        self.tokenize = Endpoint(self._tokenize, (TokenizeCompletionRequest, TokenizeChatRequest))
        self.detokenize = Endpoint(self._detokenize, (DetokenizeRequest,))
        self.pooling = Pooling(launch, engine, self.handlers)

    async def open_pooling(self) -> None:
        """Only the loaded model can say what it pools."""
        tasks = self.pooling.open(await self.engine.get_supported_tasks())
        self.facts = replace(self.facts, tasks=tasks, input_types=tuple(self.pooling.prefixes))

    async def models(self) -> list[Json]:
        listing = await self.handlers.models.show_available_models()
        return [card.model_dump(exclude={"permission"}) for card in listing.data]

    async def newest_turns(self, request: ApiRequest, budget: int) -> Any:
        """What is left of a Responses request's input, once it fits into `budget` tokens."""

        async def count(items: list[Json]) -> int:
            return await self._count_input(replace(request, body=request.body | {"input": items}))

        if isinstance(items := request.body["input"], str):
            return items
        return await truncation.newest_turns(items, budget, count)

    async def _chat(self, request: ApiRequest) -> Json | Events:
        generation = Generation(self.engine, request)
        result = await self._start_chat(generation)
        return _whole(result, generation) if isinstance(result, dict) else result

    async def _chat_batch(self, request: ApiRequest) -> Json | Events:
        generations = [Generation(self.engine, part) for part in request.parts]
        for generation in generations:
            generation.logprobs = generations[0].logprobs
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._start_chat(each)) for each in generations]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        replies = [cast(Json, task.result()) for task in tasks]
        return _whole(normalize.joined(replies), generations[0])

    async def _start_chat(self, generation: Generation) -> Json | Events:
        request, body = generation.request, generation.request.body
        self._check_tool_choice(body)
        body.setdefault("request_id", request.id)
        if "max_tokens" in body:  # pydantic would warn at each read that it is deprecated
            body.setdefault("max_completion_tokens", body["max_tokens"])
        handler = self.handlers.chat.bound_to(generation)

        async def create(parsed: Any, http: Any) -> Any:
            if request.picture is not None:
                parsed.messages = await ocr.showing(request.picture, self.engine.renderer)
            return await handler.create_chat_completion(parsed, http)

        result = await call(create, ChatCompletionRequest, request)
        return _completion_reply(handler, result)

    async def _completion(self, request: ApiRequest) -> Json | Events:
        request.body.setdefault("request_id", request.id)
        handler = self.handlers.completion.bound_to(Generation(self.engine, request))
        result = await call(handler.create_completion, CompletionRequest, request)
        result = _completion_reply(handler, result)
        return _whole(result, handler.generation) if isinstance(result, dict) else result

    async def _input_tokens(self, request: ApiRequest) -> Json:
        return {"object": "response.input_tokens", "input_tokens": await self._count_input(request)}

    async def _count_input(self, request: ApiRequest) -> int:
        async def render(parsed: Any, _: Any) -> Any:
            refusal = await self.handlers.responses._check_model(parsed)
            render = self.handlers.renderer.render_responses
            return refusal or await render(parsed, trial=True, skip_mm_cache=True)

        prepare_responses(request)
        result = await call(render, ResponsesRequest, request)
        return len(result.engine_input["prompt_token_ids"])

    async def _responses(self, request: ApiRequest) -> Json | Events:
        body = request.body
        self._check_tool_choice(body)
        reply_budget.reserve_response(body)
        prepare_responses(request)
        # A stream keeps each token's logprobs for its last events.
        generation = Generation(self.engine, request, defer_logprobs=bool(body.get("stream")))
        handler = self.handlers.responses.bound_to(generation)
        result = await call(handler.create_responses, ResponsesRequest, request)
        if isinstance(result, AsyncGenerator):
            return _events(responses.events(result, generation), generation, bytes)
        return _whole(await responses.whole(result, generation), generation)

    async def _messages(self, request: ApiRequest) -> Json | Events:
        self._check_tool_choice(request.body)
        request.body.setdefault("model", self.model_names[0])
        handler = self.handlers.messages.bound_to(Generation(self.engine, request))
        result = await call(handler.create_messages, AnthropicMessagesRequest, request)
        if isinstance(result, AsyncGenerator):
            return _events(result, handler.generation, str.encode)
        return {"stop_reason": None, "stop_sequence": None} | _dump(result, exclude_none=True)

    async def _count_tokens(self, request: ApiRequest) -> Json:
        request.body.setdefault("model", self.model_names[0])
        handler = self.handlers.messages.bound_to(Generation(self.engine, request))
        result = await call(handler.count_tokens, AnthropicCountTokensRequest, request)
        return _dump(result, exclude_none=True)

    async def _tokenize(self, request: ApiRequest) -> Json:
        model = TokenizeChatRequest if "messages" in request.body else TokenizeCompletionRequest
        # vLLM would look the strings up on the event loop.
        strings = request.body.pop("return_token_strs", False)
        data = dict(await call(self.handlers.tokens.create_tokenize, model, request))
        each = reply_budget.ID_BYTES + strings * reply_budget.TOKEN_STRING_BYTES
        reply_budget.reserve_repeated(data["count"] * each)
        ids, names = data["tokens"], self.engine.renderer.get_tokenizer().convert_ids_to_tokens
        data["tokens"] = await threads.run(_array, ids, list)
        if strings:
            data["token_strs"] = await threads.run(_array, ids, names)
        return data

    async def _detokenize(self, request: ApiRequest) -> Json:
        def size() -> int:
            counts: Counter[int] = Counter(request.body["tokens"])
            names = self.engine.renderer.get_tokenizer().convert_ids_to_tokens(list(counts))
            return sum(len(name or "") * n for name, n in zip(names, counts.values(), strict=False))

        async def handle(parsed: Any, http: Any) -> Any:
            reply_budget.reserve_repeated(await threads.run(size))
            return await self.handlers.tokens.create_detokenize(parsed, http)

        return _dump(await call(handle, DetokenizeRequest, request))

    def _check_tool_choice(self, body: Json) -> None:
        choice = body.get("tool_choice", "auto")
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if body.get("tools") and kind == "auto" and not self.handlers.reads_tool_calls:
            entry = self.launch.recipe.entries.get("tool_parser")
            why = f": {entry.source}" if entry and entry.source else ""
            raise invalid(
                "No tool parser is in force for this model, so it cannot choose a tool by itself"
                f"{why}. Name a tool or require one in tool_choice, or start the server with "
                "--tool-call-parser.",
                param="tool_choice",
                code="unsupported_parameter",
            )


def _facts(launch: Launch, engine: Engine) -> EngineFacts:
    model, thinking = engine.model_config, engine.vllm_config.reasoning_config
    media = (
        engine.renderer.mm_processor.info.allowed_mm_limits if engine.renderer.mm_processor else {}
    )
    template = launch.recipe.template or launch.checkpoint.chat_template or ""
    connectors = {
        "kv_transfer_params": engine.vllm_config.kv_transfer_config,
        "ec_transfer_params": engine.vllm_config.ec_transfer_config,
    }
    return EngineFacts(
        model.get_vocab_size(),
        model.max_model_len,
        model.max_logprobs,
        sees_images=bool(media.get("image") or media.get("vision_chunk")),
        max_images=media.get("image") or media.get("vision_chunk") or 0,
        has_thinking_budget=thinking is not None and thinking.enabled,
        template_words=frozenset(re.findall(r"\w+", template)),
        takes_references=engine.takes_references,
        transfers=frozenset(name for name, config in connectors.items() if config is not None),
    )


def _completion_reply(handler: Chat | Completion, result: Any) -> Json | Events:
    if isinstance(result, AsyncGenerator):
        return _events(result, handler.generation, bytes)
    data = result if isinstance(result, dict) else handler.tidy(result.model_dump())
    return normalize.reply(data, handler.generation.drafts)


def _whole(data: Json, generation: Generation) -> Json | Events:
    """A reply with many logprobs is sent as it is written, and never held as a whole."""
    if not generation.logprobs.writers:
        return data
    encoded = orjson.dumps(data, option=orjson.OPT_NON_STR_KEYS)
    return pacing.Pace().each(generation.logprobs.fill(encoded))


async def _events(
    items: AsyncGenerator[Any, None], generation: Generation, encode: Callable[[Any], bytes]
) -> Events:
    """A stream whose every failure is raised as an ApiError."""
    pace = pacing.Pace()
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                if generation.error is not None:
                    raise generation.error
                # Whole events only, since a keep-alive may come between any two pieces.
                yield await pace.join(generation.logprobs.fill(encode(item)))
    except Exception as error:
        raise generation.fail(error) from None


def _array(ids: list[int], convert: Callable[[list[int]], list[Any]]) -> orjson.Fragment:
    """As JSON, written in slices: millions of items in one call would hold the GIL for a second."""
    slices = (ids[start : start + _ARRAY_SLICE] for start in range(0, len(ids), _ARRAY_SLICE))
    return orjson.Fragment(b"[%b]" % b",".join(orjson.dumps(convert(s))[1:-1] for s in slices))


def _dump(result: Any, **options: bool) -> Json:
    data: Json = result.model_dump(**options)
    return data
