"""vLLM's AsyncLLM, with Galley's checks on the way in."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from typing_extensions import override
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor

from galley.server.core.admission import IN_BATCH, next_stage
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import patch
from galley.server.engine.features.grammars.frontend import Verdicts, as_text
from galley.server.engine.features.registry import FEATURES
from galley.server.engine.features.yielding import BATCH_PRIORITY
from galley.server.engine.serving import errors
from galley.server.engine.serving.prompts import vocabulary

# Gets vLLM's RequestState and EngineCoreRequest for each sequence, before it has any output.
OnSequence = Callable[[Any, Any], None]


class Engine(AsyncLLM):
    def attach(self, launch: Launch) -> None:
        self._admit = [functools.partial(feature.check_request, launch) for feature in FEATURES]
        self._ended: str | None = None
        self._grammars = Verdicts(self.engine_core) if "grammars" in launch.plugins else None
        self.takes_references = "drafts" in launch.plugins and self.renderer.tokenizer is not None
        self._submitting: dict[str, OnSequence] = {}
        outputs: OutputProcessor = self.output_processor
        self._stock_register = patch(outputs, "add_request", self._register)
        self._missed: deque[str] = deque(maxlen=4096)
        if (cache := self.renderer.mm_processor_cache) is not None:
            self._invalidate = patch(
                cast(BaseMultiModalProcessorCache, cache), "invalidate", self._note_miss
            )

    def check(self, params: SamplingParams) -> None:
        if self._ended is not None:
            raise errors.engine_down(self._ended)
        for admit in self._admit:
            admit(params)
        if params.structured_outputs is not None:
            as_text(params.structured_outputs)

    async def check_grammar(self, prompt: Any, params: SamplingParams) -> None:
        if self._grammars is not None:
            # vLLM chooses the backend and adds the stop tokens here.
            tasks = await self.get_supported_tasks()
            final = self.input_processor.process_inputs("", prompt, params, supported_tasks=tasks)
            await self._grammars.check(final.sampling_params)

    async def submit(
        self, name: str, prompt: Any, params: Any, on_sequence: OnSequence, **options: Any
    ) -> Any:
        """Returns vLLM's queue of the outputs."""
        while name in self._submitting:  # Clients choose their ids.
            name += "+"
        self._submitting[name] = on_sequence
        try:
            return await self.add_request(name, prompt, params, **options)
        finally:
            del self._submitting[name]

    def end_all(self, cause: str) -> None:
        """End every request with a 503, including those that have yet to arrive here."""
        self._ended = cause
        self.output_processor.propagate_error(errors.engine_down(cause))

    def lost_image(self, prompt: Any) -> bool:
        hashes = prompt.get("mm_hashes", {}).values()
        return any(name in self._missed for names in hashes for name in names)

    @override
    async def _add_request(self, request: Any, *rest: Any) -> None:
        if IN_BATCH.get():
            request.priority = BATCH_PRIORITY
        await next_stage()
        try:
            await super()._add_request(request, *rest)
        except BaseException:
            # vLLM may have registered the request by now, and would keep it for ever.
            if not self.errored:
                await self.abort(request.request_id, internal=True)
            raise

    def _register(self, request: Any, prompt: Any, parent: Any, index: int, queue: Any) -> None:
        if index == 0:
            vocabulary.check(request, self.model_config.get_vocab_size())
        self._stock_register(request, prompt, parent, index, queue)
        state = self.output_processor.request_states[request.request_id]
        params = request.sampling_params  # None when pooling
        # The watchdog reads it.
        state.has_grammar = params is not None and params.structured_outputs is not None
        if params is not None:
            self._submitting[request.external_req_id](state, request)
        elif self._ended is not None:
            raise errors.engine_down(self._ended)

    def _note_miss(self, image_hash: str) -> None:
        """The frontend's cache assumes that the engine has every image that was rendered, even
        for a request that was then refused. vLLM drops such an entry, and expects a retry."""
        self._missed.append(image_hash)
        self._invalidate(image_hash)
