"""Sends many files to a server, a few pages per request, so that an interruption loses little."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich.progress import Progress

from galley.server.core.errors import ApiError
from galley.server.documents import drawing, kinds
from galley.server.documents.jobs import PageRef
from galley.server.documents.pool import WorkerPool, default_count
from galley.server.ocr.schema import OcrPage, Outcome
from galley.server.ocr_client import overlay
from galley.server.ocr_client.client import Client, FileRefusedError, FileTooLargeError, ServerError
from galley.server.ocr_client.folder import OtherSourceError, Results
from galley.server.ocr_client.record import FolderError, Origin, read_origin, write

# Every request uploads the whole file, so a large file goes with more pages at a time.
MIN_PAGES, MAX_PAGES, BYTES_PER_PAGE = 4, 64, 2 << 20
_NO_LIMIT = 1 << 40  # The server enforces the pixel limit.


@dataclass(frozen=True, slots=True)
class Flag:
    outcome: Outcome
    doubts: list[str]


@dataclass
class File:
    name: Path
    path: Path
    results: Results
    failure: str | None = None
    origin: Origin | None = None
    is_office: bool = False
    frames: list[int] = field(default_factory=list)
    missing: set[int] = field(default_factory=set)
    flagged: dict[int, Flag] = field(default_factory=dict)
    read: int = 0
    kept: int = 0
    too_large: bool = False
    finished: bool = False

    @property
    def document(self) -> Path:
        """What is drawn and sent."""
        return self.results.converted if self.is_office else self.path


class Batch:
    def __init__(
        self, client: Client, progress: Progress, jobs: int, boxes: bool, headers: bool
    ) -> None:
        self._client = client
        self._progress = progress
        self._jobs = jobs
        self._slots = asyncio.Semaphore(jobs)
        self._boxes = boxes
        self._headers = headers
        self._moves: set[tuple[Path, Path]] = set()
        self._workers = WorkerPool()
        self._bar = progress.add_task("Opening files", total=None)

    async def run(self, files: list[File], image_mode: str | None) -> None:
        """Records each file's outcome in its File. Raises ServerError if the run must stop."""
        try:
            model = await self._client.model()
            await self._open_all([file for file in files if not file.failure], model, image_mode)
            opened = [file for file in files if not file.failure]
            self._progress.reset(
                self._bar,
                description="Reading pages",
                total=sum(len(file.frames) for file in opened),
                completed=sum(file.kept for file in opened),
            )
            async with asyncio.TaskGroup() as group:
                for file in opened:
                    with _record_failure(file):
                        await self._send(file, group)
        except* ServerError as errors:
            first: BaseException = errors
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        finally:
            self._workers.close()
            await self._client.close()

    async def _open_all(self, files: list[File], model: str, image_mode: str | None) -> None:
        self._progress.update(self._bar, total=len(files))
        waiting, disputed = iter(files), []

        async def consume() -> None:
            for file in waiting:
                with _record_failure(file):
                    try:
                        await self._open(file, model, image_mode)
                    except OtherSourceError:
                        disputed.append(file)
                self._progress.advance(self._bar)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(default_count(), self._jobs)):
                group.create_task(consume())
        for file in disputed:  # The other files may since have shown that the archive was copied.
            with _record_failure(file):
                await self._open(file, model, image_mode)

    async def _open(self, file: File, model: str, image_mode: str | None) -> None:
        if not file.path.is_file():
            raise FolderError("It is not a regular file.")
        digest = await asyncio.to_thread(_sha256, file.path)
        origin = Origin(str(file.path.resolve()), digest, model, image_mode, self._headers)
        before = read_origin(file.results.folder)
        unchanged = before is not None and before.sha256 == digest
        if before and unchanged:
            self._moves.add(before.move_to(origin))
        # The file must prove readable before any earlier results give way.
        file.is_office, pdf = kinds.kind_of(kinds.head_of(file.path)) == "zip", None
        if file.is_office and not (unchanged and file.document.exists()):
            pdf = await self._client.convert(file.path)
        else:
            frames = await self._workers.run(drawing.list_pages, file.document, _NO_LIMIT)
        file.results.open(origin, self._moves)
        if pdf is not None:
            write(file.document, pdf)
            frames = await self._workers.run(drawing.list_pages, file.document, _NO_LIMIT)
        file.origin, file.frames = origin, frames
        for index in range(len(frames)):
            page = file.results.page(index)
            # Retry errors, which may be temporary. A loop or a doubt would only come again.
            if page is None or _outcome(page) == "error":
                file.missing.add(index)
            else:
                file.kept += 1
                await self._flag_and_draw(file, page)

    async def _send(self, file: File, group: asyncio.TaskGroup) -> None:
        step = min(max(file.document.stat().st_size // BYTES_PER_PAGE, MIN_PAGES), MAX_PAGES)
        missing = sorted(file.missing)
        self._finish(file)
        for start in range(0, len(missing), step):
            indices = missing[start : start + step]
            slots = min(-(-len(indices) // MIN_PAGES), self._jobs)
            for _ in range(slots):
                await self._slots.acquire()
            group.create_task(self._read(file, indices, slots))

    async def _read(self, file: File, indices: list[int], slots: int) -> None:
        with _record_failure(file):
            try:
                if not (file.failure or file.too_large):
                    await self._save(file, await self._client.read(file.document, indices))
            except FileTooLargeError:
                file.too_large = True
        if file.too_large:
            async with asyncio.TaskGroup() as group:
                for index in indices:
                    group.create_task(self._read_one_page(file, index))
        self._progress.advance(self._bar, len(indices))
        for _ in range(slots):
            self._slots.release()

    async def _read_one_page(self, file: File, index: int) -> None:
        """Send one page as a file of its own, when the whole file is too large to upload."""
        if file.failure:
            return
        with _record_failure(file):
            frame = file.frames[index]
            excerpt = await self._workers.run(drawing.excerpt, file.document, frame, _NO_LIMIT)
            (page,) = await self._client.read(excerpt, [0])
            page.index = index
            await self._save(file, [page])

    async def _save(self, file: File, pages: list[OcrPage]) -> None:
        for page in pages:
            file.results.add(page)
            file.missing.remove(page.index)
            file.read += 1
        self._finish(file)
        for page in pages:
            await self._flag_and_draw(file, page)

    async def _flag_and_draw(self, file: File, page: OcrPage) -> None:
        if (outcome := _outcome(page)) != "stop":
            doubts = (found.message for found in page.findings if found.status == "doubt")
            file.flagged[page.index] = Flag(outcome, list(dict.fromkeys(doubts)))
        if (
            self._boxes
            and (size := page.dimensions)
            and not file.results.boxes(page.index).exists()
        ):
            ref = PageRef(file.document, file.frames[page.index], size.dpi, _NO_LIMIT)
            drawn = await self._workers.run(overlay.draw, ref, page)
            file.results.add_boxes(page.index, drawn)

    def _finish(self, file: File) -> None:
        if not file.missing:
            file.results.finish(len(file.frames))
            file.finished = True


@contextmanager
def _record_failure(file: File) -> Iterator[None]:
    """One bad file does not stop the others."""
    try:
        yield
    except (ApiError, FileRefusedError, FolderError, OSError) as error:
        file.failure = file.failure or str(error)


def _outcome(page: OcrPage) -> Outcome:
    return page.outcome or page.finish_reason


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
