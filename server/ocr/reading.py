"""From one page's picture, or a part of it, to blocks: the model's attempts and the second try."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, TypeVarTuple

from galley.server.core.errors import ApiError, invalid
from galley.server.documents import jobs
from galley.server.documents.geometry import Box
from galley.server.documents.layer import Layer
from galley.server.documents.pool import WorkerBugError, WorkerError, default_count
from galley.server.documents.sizing import Sizing
from galley.server.gateway import Gateway
from galley.server.ocr import references, schema
from galley.server.ocr.parsers import formats
from galley.server.ocr.reply import PageResult

# Per request. Each failure can block a worker for a whole timeout.
MAX_WORKER_FAILURES = 3

_WORD = re.compile(r"[^\W\d_]+")
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Reader:
    """Serves one request. `name` is its id, and the prefix of each generation's id."""

    def __init__(self, gateway: Gateway, options: schema.Options, name: str) -> None:
        assert gateway.recipe.ocr is not None
        self._gateway = gateway
        self._recipe = gateway.recipe.ocr
        self._model = gateway.model_names[0]
        self._options = options
        self._name = name
        # One worker is always left for other documents.
        self.worker_slots = asyncio.Semaphore(default_count() - 1)
        self._failures = 0

    async def prepare(self, page: jobs.PageRef, layer: bool) -> jobs.Prepared:
        layer = layer or self._gateway.backend.takes_references
        return await self.work(jobs.prepare, page, self._gateway.limits.image_bytes, layer)

    async def page(self, index: int, page: jobs.PageRef, prepared: jobs.Prepared) -> PageResult:
        if prepared.url is None:
            return PageResult(index, "stop", prepared.geometry)
        reference = await self._reference(prepared.layer, Box(0, 0, *prepared.geometry.size))
        return await self._recognise(
            index, prepared.geometry, prepared.url, f"{self._name}-{index}", reference
        )

    async def region(
        self, index: int, page: jobs.PageRef, geometry: jobs.Geometry, box: Box, layer: Layer
    ) -> PageResult:
        """Read `box` as a picture of its own. The blocks' boxes are on the whole page."""
        url = await self.work(jobs.region, page, box, self._gateway.limits.image_bytes)
        if url is None:
            return PageResult(index, "stop", geometry)
        name = f"{self._name}-{index}-region-{box.left}-{box.top}"
        part = replace(geometry, size=(box.width, box.height))
        result = await self._attempt(index, part, url, name, {}, await self._reference(layer, box))
        blocks = [
            replace(block, box=block.box.moved(box.left, box.top) if block.box else box)
            for block in result.blocks
        ]
        return replace(result, geometry=geometry, blocks=blocks)

    async def work(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        async with self.worker_slots:
            if self._failures >= MAX_WORKER_FAILURES:
                raise WorkerError(f"{self._failures} other pages failed, so this one was not tried")
            try:
                return await self._gateway.workers.run(function, *arguments)
            except WorkerError:
                self._failures += 1
                raise

    async def _reference(self, layer: Layer | None, area: Box) -> str | None:
        """What the model should write for `area`, to draft from. A page can be read without it."""
        if not self._gateway.backend.takes_references:
            return None
        if layer:
            with contextlib.suppress(WorkerError, WorkerBugError):
                workers = self._gateway.workers
                return await workers.run(references.write, self._recipe.format, layer, area)
        return references.write(self._recipe.format, None, area)

    async def _recognise(
        self, index: int, geometry: jobs.Geometry, url: str, name: str, reference: str | None
    ) -> PageResult:
        first = await self._attempt(index, geometry, url, name, {}, reference)
        # A loop that counts or drifts escapes the detector and runs out of tokens instead.
        if first.finish_reason == "stop" or not self._recipe.retry:
            return first
        try:
            second = await self._attempt(
                index, geometry, url, f"{name}-retry", self._recipe.retry, reference
            )
        except ApiError as error:
            if error.status != 400:
                raise
            return replace(first, error=invalid(f"The second try failed: {error.message}"))
        # A retry that stops with far fewer words than the first attempt has skipped text.
        ended = second.finish_reason == "stop" and second.blocks
        if ended and 2 * _distinct_words(second) >= _distinct_words(first):
            return second
        if second.finish_reason == "stop":
            return first
        return max(first, second, key=_distinct_words)

    async def _attempt(
        self,
        index: int,
        geometry: jobs.Geometry,
        url: str,
        name: str,
        overrides: dict[str, Any],
        reference: str | None,
    ) -> PageResult:
        content = [{"type": "image_url", "image_url": {"url": url}}]
        body = {**overrides, "model": self._model}
        body["messages"] = [{"role": "user", "content": content}]
        if mode := self._options.image_mode:
            body["mm_processor_kwargs"] = {"image_mode": mode} | body.get("mm_processor_kwargs", {})
        choice = (await self._gateway.chat(body, name, reference))["choices"][0]
        reason: schema.FinishReason = "stop"
        if choice.get("stop_reason") == "repetition_detected":
            reason = "repetition"
        elif choice["finish_reason"] == "length":
            reason = "length"
        elif choice["finish_reason"] != "stop":
            message = f"The engine ended page {index} with {choice['finish_reason']!r}."
            raise ApiError(500, message, code="internal_error")
        output = choice["message"].get("content") or ""
        seen = Sizing.given(self._recipe).of(geometry.size)
        try:
            blocks = await self._gateway.workers.run(
                formats.parse, self._recipe.format, output, geometry.size, reason == "stop", seen
            )
        except WorkerError:  # A parser that hangs or crashes is no fault of the file's.
            raise WorkerBugError("the parser did not finish") from None
        return PageResult(index, reason, geometry, blocks)


def _distinct_words(result: PageResult) -> int:
    """How much was read; a loop adds length or numbers, but no words."""
    return len({word for block in result.blocks for word in _WORD.findall(block.content)})
