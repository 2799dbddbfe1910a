"""From one page's picture, or a part of it, to blocks: the model's attempts and the second try."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from galley.server.core.errors import ApiError, invalid
from galley.server.core.types import Pixels
from galley.server.documents import jobs
from galley.server.documents.geometry import Box
from galley.server.documents.layer import Layer
from galley.server.documents.pixels import gaps
from galley.server.documents.pixels.page import Scan
from galley.server.documents.pool import WorkerBugError, WorkerError, default_count
from galley.server.documents.sizing import Sizing
from galley.server.gateway import Gateway
from galley.server.ocr import confidence, coverage, references, schema, tries, words
from galley.server.ocr.parsers import formats
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.reply import PageResult

# Per request. Each failure can block a worker for a whole timeout.
MAX_WORKER_FAILURES = 3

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
        self._outputs: dict[int, list[words.Output]] = {}  # By page, for confidence scores.

    async def prepare(self, page: jobs.PageRef, layer: bool) -> jobs.Prepared:
        layer = layer or self._gateway.backend.takes_references
        return await self.work(jobs.prepare, page, layer)

    async def page(self, index: int, page: jobs.PageRef, prepared: jobs.Prepared) -> PageResult:
        geometry = prepared.geometry
        whole = Box(0, 0, *geometry.size)
        result = PageResult(index, "stop", geometry, findings=list(prepared.findings))
        for number, (box, pixels) in enumerate(prepared.parts):
            name = f"{self._name}-{index}" + f"-part-{number}" * (box != whole)
            reference = await self._reference(prepared.layer, box)
            part = await self._recognise(index, _of(geometry, box), pixels, name, reference)
            result.blocks.extend(coverage.placed(part.blocks, box, whole))
            result.findings.extend(replace(found, box=box) for found in part.findings)
            if result.finish_reason == "stop":
                result = replace(result, finish_reason=part.finish_reason, error=part.error)
        if prepared.scan and result.finish_reason == "stop":
            result = await self._cover(result, page, geometry, prepared.scan)
        return result

    async def region(
        self, index: int, page: jobs.PageRef, geometry: jobs.Geometry, box: Box, layer: Layer
    ) -> PageResult:
        """Read `box` as a picture of its own. The blocks' boxes are on the whole page."""
        pixels = await self.work(jobs.region, page, box)
        if pixels is None:
            return PageResult(index, "stop", geometry)
        return await self._region(index, geometry, box, pixels, 0, layer)

    async def score(self, page: schema.OcrPage) -> None:
        """Fill in the confidence scores, if the request asked for them."""
        if granularity := self._options.confidence_scores_granularity:
            outputs = self._outputs.pop(page.index, [])
            async with self.worker_slots:
                found = await self._own(words.align, outputs, confidence.texts(page, granularity))
            confidence.fill(page, granularity, found)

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

    async def _own(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Work on the model's output, whose failure is no fault of the file's."""
        try:
            return await self._gateway.workers.run(function, *arguments)
        except WorkerError:
            raise WorkerBugError("the parser did not finish") from None

    async def _cover(
        self, result: PageResult, page: jobs.PageRef, geometry: jobs.Geometry, scan: Scan
    ) -> PageResult:
        """Read again where a scan has ink that no block covers."""
        blocks, em = result.blocks, gaps.em_of(scan)
        findings, unread = await self.work(coverage.inspect, page, scan, blocks)
        for gap, part in unread:
            read: list[Block] = []
            try:
                if part:
                    again = await self._region(result.index, geometry, *part, gap.quarter_turns)
                    read = again.blocks if again.finish_reason == "stop" else []
            except ApiError as error:
                if error.status != 400:  # A refusal leaves the gap in doubt, and the page whole.
                    raise
            blocks, finding = await self._own(coverage.fill, blocks, gap, read, em)
            findings.append(finding)
        blocks = coverage.in_lines(blocks, geometry.size, em)
        return replace(result, blocks=blocks, findings=result.findings + findings)

    async def _region(
        self,
        index: int,
        geometry: jobs.Geometry,
        box: Box,
        pixels: Pixels,
        quarter_turns: int,
        layer: Layer | None = None,
    ) -> PageResult:
        name = f"{self._name}-{index}-region-{box.left}-{box.top}"
        part, reference = _of(geometry, box, quarter_turns), await self._reference(layer, box)
        result = await self._attempt(index, part, pixels, reference, name, {})
        blocks = coverage.placed(result.blocks, box, Box(0, 0, *geometry.size), quarter_turns)
        return self._kept(replace(result, geometry=geometry, blocks=blocks))

    async def _recognise(
        self, index: int, geometry: jobs.Geometry, pixels: Pixels, name: str, reference: str | None
    ) -> PageResult:
        attempt, retry = (
            partial(self._attempt, index, geometry, pixels, reference),
            self._recipe.retry,
        )
        first = await attempt(name, {})
        # A loop that counts or drifts escapes the detector and runs out of tokens instead.
        if first.finish_reason == "stop" or not retry:
            return self._kept(first)
        patience = {key: retry[key] for key in tries.PATIENCE if key in retry}
        # vLLM lists the chosen token first, so the model's own choice may be the second.
        watch = {"logprobs": True, "top_logprobs": 2} if retry != patience else {}
        try:
            best = tries.better(first, await attempt(f"{name}-retry", retry | watch))
            if best.finish_reason != "stop" or not tries.broke_a_repeat(best.tokens):
                return self._kept(best)
            # If the text truly repeats, the model gets to its end when it is left to.
            if patience and (first.finish_reason == "repetition" or "max_tokens" in patience):
                patient = tries.better(first, await attempt(f"{name}-patient", patience))
                if patient.finish_reason == "stop":
                    return self._kept(patient)
            return self._kept(tries.in_doubt(first, best))
        except ApiError as error:
            if error.status != 400:
                raise
            failure = invalid(f"The second try failed: {error.message}")
            return self._kept(replace(first, error=failure))

    def _kept(self, result: PageResult) -> PageResult:
        if self._options.confidence_scores_granularity:
            output = words.Output.of(result.output, result.tokens)
            self._outputs.setdefault(result.index, []).append(output)
        return replace(result, output="", tokens=())

    async def _attempt(
        self,
        index: int,
        geometry: jobs.Geometry,
        pixels: Pixels,
        reference: str | None,
        name: str,
        overrides: dict[str, Any],
    ) -> PageResult:
        body = {**overrides, "model": self._model}
        if self._options.confidence_scores_granularity:
            body["logprobs"] = True
        if mode := self._options.image_mode:
            body["mm_processor_kwargs"] = {"image_mode": mode} | body.get("mm_processor_kwargs", {})
        choice = (await self._gateway.read(body, name, pixels, reference))["choices"][0]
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
        blocks = await self._own(
            formats.parse, self._recipe.format, output, geometry.size, reason == "stop", seen
        )
        tokens = (choice.get("logprobs") or {}).get("content") or ()
        result = PageResult(index, reason, geometry, blocks, output=output, tokens=tokens)
        return replace(result, findings=formats.doubts(self._recipe.format, output))


def _of(page: jobs.Geometry, box: Box, quarter_turns: int = 0) -> jobs.Geometry:
    size = (box.height, box.width) if quarter_turns % 2 else (box.width, box.height)
    return replace(page, size=size)
