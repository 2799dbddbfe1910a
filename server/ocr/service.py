"""Reads a document: draws its pages in workers, has the engine read them, and builds the reply."""

import asyncio
import contextlib
import ctypes
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from galley.server.core import metrics
from galley.server.core.admission import IN_BATCH, TICKET
from galley.server.core.errors import ApiError, invalid
from galley.server.documents import drawing, jobs
from galley.server.documents.geometry import Box
from galley.server.documents.pool import WorkerBugError, WorkerError
from galley.server.documents.sizing import Sizing
from galley.server.gateway import Gateway
from galley.server.ocr import schema
from galley.server.ocr.annotations import Annotator, ChatModel
from galley.server.ocr.checks.checking import checked
from galley.server.ocr.reading import Reader
from galley.server.ocr.reply import Assembler, PageResult, truncation_comment, without_empty_tables

# Pages being drawn or read at once, per engine, over all requests. This bounds memory.
PAGES_IN_FLIGHT_GPU = 256
PAGES_IN_FLIGHT_CPU = 4
PAGES_BETWEEN_TRIMS = 32

_Item = TypeVar("_Item")


class OcrService:
    def __init__(self, gateway: Gateway, others: Callable[[], Sequence[ChatModel]] = tuple) -> None:
        """`others` gives the chat models that are served beside this one."""
        assert gateway.recipe.ocr is not None
        self.gateway = gateway
        self.recipe = gateway.recipe.ocr
        engines: int = gateway.backend.launch.args.data_parallel_size
        each = PAGES_IN_FLIGHT_GPU if gateway.backend.on_gpu else PAGES_IN_FLIGHT_CPU
        self.max_pages = engines * each
        self.page_slots = asyncio.Semaphore(self.max_pages)
        # A batch's pages may wait long for the engine, so they hold no live request's slots.
        self.batch_slots = asyncio.Semaphore(self.max_pages)
        self.workers = gateway.workers
        self.others = others
        self._requests = 0
        self._pages_since_trim = 0

    async def read(self, path: Path, options: schema.Options, name: str) -> schema.OcrResponse:
        """`name` is the request's id, and the prefix of each page's id."""
        self._requests += 1
        try:
            async with self.gateway.office.drawable(path) as drawable:
                response = await _Request(self, drawable, options, name).response()
            response.usage_info.doc_size_bytes = path.stat().st_size  # noqa: ASYNC240
            return response
        finally:
            self._requests -= 1
            if self._pages_since_trim and not self._requests:
                self._trim()

    def chat_models(self) -> Sequence[ChatModel]:
        gateway = self.gateway
        own = ChatModel(gateway.model_names[0], gateway.chat, gateway.backend.facts.max_images)
        return [own] if self.recipe.annotates else self.others()

    def page_done(self, result: PageResult) -> None:
        metrics.OCR_PAGES.labels(result.outcome).inc()
        for status, kind in {(finding.status, finding.kind) for finding in result.findings}:
            metrics.OCR_FINDINGS.labels(status, kind).inc()
        self._pages_since_trim += 1
        if self._pages_since_trim >= PAGES_BETWEEN_TRIMS:
            self._trim()

    def _trim(self) -> None:
        """Pages are decoded on many threads, and glibc would keep the peak of each one's heap."""
        self._pages_since_trim = 0
        with contextlib.suppress(AttributeError):  # Not glibc.
            asyncio.get_running_loop().run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)


class _Request:
    def __init__(self, service: OcrService, path: Path, options: schema.Options, name: str) -> None:
        self._service = service
        self._recipe = service.recipe
        self._limits = service.gateway.limits
        self._model = service.gateway.model_names[0]
        self._path = path
        self._options = options
        self._page_slots = service.batch_slots if IN_BATCH.get() else service.page_slots
        self._frames: list[int] = []
        self._results: dict[int, PageResult] = {}
        self._reader = Reader(service.gateway, options, name)
        self._annotator = Annotator(options, service.chat_models(), name)

    async def response(self) -> schema.OcrResponse:
        self._frames = await self._reader.work(
            drawing.list_pages, self._path, self._limits.page_pixels
        )
        indices = self._selected()
        await self._annotator.check()
        await self._each(indices, self._read)
        # If every page failed, return the error instead of a reply of flagged pages.
        error = self._results[indices[0]].error
        if (
            error
            and all(result.finish_reason == "error" for result in self._results.values())
            and (len(indices) == len(self._frames) or error.param != "document")
        ):
            raise error

        assembler = Assembler(self._options)
        pages, figures = [], []
        for index in indices:
            page, boxes = assembler.page(self._results.pop(index))
            pages.append(page)
            if boxes and (self._annotator.wants_crops(page) or self._options.include_image_base64):
                figures.append((page, boxes))
            await asyncio.sleep(0)
        await self._each(figures, self._crop)
        await self._each(pages, self._reader.score)
        usage = schema.OcrUsage(
            pages_processed=len(pages), doc_size_bytes=self._path.stat().st_size
        )
        reply = schema.OcrResponse(pages=pages, model=self._model, usage_info=usage)
        await self._annotator.document(reply)
        return reply

    def _selected(self) -> list[int]:
        count = len(self._frames)
        indices: list[int] = []
        asked = self._options.page_ranges() or [range(count)]
        # Clients ask for the first N pages of a file whose length they do not know.
        for pages in asked:
            start = max(pages.start, indices[-1] + 1 if indices else 0)
            indices += range(start, min(pages.stop, count))
        if not indices:
            message = f"There is no page {asked[0].start}: pages run from 0 to {count - 1}."
            raise invalid(message, param="pages")
        if len(indices) > self._limits.document_pages:
            what = f"The request is for {len(indices):,} pages (`pages` can choose fewer)"
            raise self._limits.exceeded("document_pages", what, param="pages")
        return indices

    async def _each(self, items: list[_Item], step: Callable[[_Item], Awaitable[None]]) -> None:
        """Run `step` on each item, several at once. The first error cancels the rest."""
        waiting = iter(items)

        async def consume() -> None:
            # Pages have their own bound. On the request's ticket they would add up to a 429.
            TICKET.set(None)
            for item in waiting:
                await step(item)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(items), self._service.max_pages)):
                    group.create_task(consume())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _read(self, index: int) -> None:
        geometry = None
        try:
            async with self._page_slots:
                page, checks = self._page(index), self._options.check_text is not False
                prepared = await self._reader.prepare(page, layer=checks)
                geometry = prepared.geometry
                result = await self._reader.page(index, page, prepared)
                if checks and prepared.layer:
                    result = await checked(self._reader, page, prepared.layer, result)
                result = without_empty_tables(result)
        except ApiError as error:
            if error.status not in (400, 413) and not isinstance(error, WorkerBugError):
                raise
            # Drop the traceback, which holds the page's pixels.
            cause = ApiError(error.status, error.message, code=error.code, param=error.param)
            result = PageResult(index, "error", geometry, error=cause)
        self._service.page_done(result)
        self._results[index] = result

    async def _crop(self, figures: tuple[schema.OcrPage, list[Box]]) -> None:
        page, boxes = figures
        try:
            async with self._reader.worker_slots:
                crops = await self._service.workers.run(jobs.crop, self._page(page.index), boxes)
        except (WorkerError, WorkerBugError) as error:
            page.finish_reason = page.outcome = "error"
            page.markdown += "\n\n" + truncation_comment("error", error)
            return
        await self._annotator.figures(page, crops)
        if self._options.include_image_base64:
            for image, crop in zip(page.images, crops, strict=True):
                image.image_base64 = crop

    def _page(self, index: int) -> jobs.PageRef:
        frame, recipe = self._frames[index], self._recipe
        return jobs.PageRef(
            self._path, frame, recipe.dpi, self._limits.page_pixels, Sizing.given(recipe)
        )
