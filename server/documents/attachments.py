"""Replaces the files in a conversation with their text, and their pages for a model that sees."""

import asyncio
import contextlib
import html
import itertools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from galley.server.core.admission import reserve
from galley.server.core.errors import ApiError, invalid
from galley.server.core.limits import Limits
from galley.server.core.types import Json
from galley.server.documents import drawing, jobs, kinds, text
from galley.server.documents.file_parts import FilePart, read_part
from galley.server.documents.office import Office
from galley.server.documents.pool import WorkerPool

# Legible at 10 points, and about a megapixel for a letter-sized page.
PAGE_DPI = 110
_NO_TEXT = (
    "so this model, which reads only text, cannot read it. Serve an OCR model beside it, such as "
    "ibm-granite/granite-docling-258M, or read the file through /v1/ocr first."
)


class Parts(Protocol):
    """How an API writes content."""

    def text_part(self, text: str) -> Json: ...
    def image_part(self, url: str) -> Json: ...


@dataclass
class Attachments:
    """One request's files. The limits count them together."""

    api: Parts
    limits: Limits
    workers: WorkerPool
    office: Office
    # Gives the bytes and any stored name of a file.
    load: Callable[[FilePart, str], Awaitable[tuple[bytes, str | None]]]
    sees_images: bool
    # False for an OCR model, which would take the text for its instruction.
    reads_text: bool
    # Fills in the pages that have no text, or gives None if no OCR model is served.
    read_scans: Callable[[Path, list[text.PageText]], Awaitable[list[text.PageText] | None]]
    _files: int = 0
    _bytes: int = 0
    _pages: int = 0
    _images: int = 0
    _characters: int = 0

    async def expand(self, body: Json, field: str) -> None:
        await self._expand(body, "system", "system", sees=False)
        messages = body.get(field)
        for index, message in enumerate(messages if isinstance(messages, list) else ()):
            if isinstance(message, dict):
                sees = self.sees_images and message.get("role") not in ("system", "developer")
                for key in ("content", "output"):
                    await self._expand(message, key, f"{field}[{index}].{key}", sees)

    async def _expand(self, holder: Json, key: str, param: str, sees: bool) -> None:
        if not isinstance(holder.get(key), list):
            return
        parts: list[Any] = []
        for index, part in enumerate(holder[key]):
            where = f"{param}[{index}]"
            if isinstance(part, dict) and (file := read_part(part, where)) is not None:
                try:
                    parts += await self._parts_of(file, where, sees)
                except ApiError as error:
                    error.param = where
                    raise
            else:
                if isinstance(part, dict):  # A tool's result.
                    await self._expand(part, "content", f"{where}.content", sees)
                parts.append(part)
        holder[key] = parts

    async def _parts_of(self, file: FilePart, param: str, sees: bool) -> list[Json]:
        self._files += 1
        if self._files > self.limits.images:
            raise self.limits.exceeded("images", "The request has too many files")
        name, content = file.name, file.content
        if content is None:
            data, stored_name = await self.load(file, param)
            name = name or stored_name
            self._bytes += len(data)
            if self._bytes > self.limits.body_bytes:
                what = "The files together have too many bytes"
                raise self.limits.exceeded("body_bytes", what, status=413)
            if (decoded := _as_text(data)) is not None:
                content = [self._count(decoded)]
            elif kind := kinds.kind_of(data):
                content = await self._read_pages(data, is_image=kind == "image", sees=sees)
                if (file.is_image and sees) or not self.reads_text:
                    return [part for part in content if not isinstance(part, str)]
            else:
                cause = (
                    "is not a PDF, DOCX, PPTX, XLSX, an image or UTF-8 text" if data else "is empty"
                )
                message = f"The file {cause}. Export it as a PDF, or save it as UTF-8."
                raise invalid(message, code="invalid_document")
        title = f' name="{html.escape(name)}"' if name else ""
        context = [f"<context>{file.context}</context>"] if file.context else []
        return self._joined([f"<document{title}>", *context, *content, "</document>"])

    async def _read_pages(self, data: bytes, *, is_image: bool, sees: bool) -> list[str | Json]:
        limits, content = self.limits, list[str | Json]()
        async with self._on_disk(data) as path:
            frames = await self.workers.run(drawing.list_pages, path, limits.page_pixels)
            self._pages += len(frames)
            self._images += len(frames) * sees
            if self._pages > limits.document_pages:
                raise limits.exceeded("document_pages", f"The files have {self._pages:,} pages")
            if self._images > limits.images:
                raise limits.exceeded("images", f"The model would see {self._images:,} pages")
            texts = [text.PageText("", "scan")] * len(frames)
            if not is_image:
                room = limits.prompt_chars - self._characters
                texts = await self.workers.run(text.read_pdf, path, room)
            for page in texts:
                self._count(page.text)
            if not sees and (cause := _unreadable(texts, is_image=is_image)):
                read = await self.read_scans(path, texts) if self.reads_text else None
                if read is None:
                    raise invalid(f"{cause}, {_NO_TEXT}", code="unreadable_document")
                for page, before in zip(read, texts, strict=True):
                    self._count(page.text[len(before.text) :])
                texts = read
            for number, (frame, page) in enumerate(zip(frames, texts, strict=True), 1):
                content += [f"[Page {number}]"] * (len(frames) > 1)
                if sees:
                    reference = jobs.PageRef(path, frame, PAGE_DPI, limits.page_pixels)
                    size = limits.image_bytes // 2
                    url = await self.workers.run(jobs.render, reference, size)
                    reserve(size=len(url))
                    content.append(self.api.image_part(url))
                elif page.missing:
                    content.append("[A picture, which is not shown]")
                elif not page.text:
                    content.append("[A blank page]")
                content += [page.text] * bool(page.text)
        return content

    @contextlib.asynccontextmanager
    async def _on_disk(self, data: bytes) -> AsyncIterator[Path]:
        with tempfile.NamedTemporaryFile(prefix="galley-document-") as file:
            await asyncio.to_thread(file.write, data)
            file.flush()
            async with self.office.drawable(Path(file.name)) as path:
                yield path

    def _count(self, piece: str) -> str:
        self._characters += len(piece)
        if self._characters > self.limits.prompt_chars:
            raise self.limits.exceeded("prompt_chars", "The files have too many characters")
        reserve(size=len(piece))
        return piece

    def _joined(self, content: list[str | Json]) -> list[Json]:
        parts: list[Json] = []
        for is_text, run in itertools.groupby(content, lambda item: isinstance(item, str)):
            items: list[Any] = list(run)
            parts += [self.api.text_part("\n".join(items))] if is_text else items
        return parts


def _unreadable(pages: list[text.PageText], *, is_image: bool) -> str | None:
    if is_image:
        return "The file is an image"
    scans = [str(number) for number, page in enumerate(pages, 1) if page.missing == "scan"]
    if scans:
        which = ", ".join(scans[:10]) + ", ..." * (len(scans) > 10)
        return f"The PDF is a scan, with no text of its own on page {which}"
    if not any(page.text for page in pages) and any(page.missing for page in pages):
        return "The PDF has no text of its own"
    return None


def _as_text(data: bytes) -> str | None:
    with contextlib.suppress(UnicodeError):
        decoded = data.decode("utf-8-sig")
        # A simple PDF is all ASCII.
        if decoded and "\0" not in decoded and not decoded[:1024].lstrip().startswith("%PDF-"):
            return decoded.replace("\r\n", "\n")
    return None
