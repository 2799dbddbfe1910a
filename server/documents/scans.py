"""Has the OCR model on the same port read scanned pages for a model that reads only text."""

import asyncio
import hashlib
from dataclasses import dataclass
from pathlib import Path

from galley.server.core.errors import TOO_LONG, invalid
from galley.server.core.peers import Peers
from galley.server.core.request import ApiRequest
from galley.server.documents.text import PageText

# The pages, from 1, that the OCR model did not finish or is in doubt about.
HEADER = "x-galley-flagged-pages"
PAGES_IN_HEADER = 100
# Each round reads twice as many, so a scan that is far too long is refused early.
FIRST_ROUND = 8
# Twice what prose has. More text than this cannot fit.
CHARACTERS_PER_TOKEN = 8
# A conversation sends its files again with each turn, so the latest readings are kept.
KEPT_CHARACTERS = 16_000_000
KEPT_DOCUMENTS = 1024


@dataclass(frozen=True, slots=True)
class _Page:
    markdown: str
    is_flagged: bool
    has_failed: bool  # which may pass, so it is not kept


class Scans:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        # By owner and digest, with their characters. The oldest is first.
        self._kept: dict[tuple[str, bytes], tuple[dict[int, _Page], int]] = {}

    async def read(
        self, request: ApiRequest, context: int | None, path: Path, pages: list[PageText]
    ) -> list[PageText] | None:
        """`pages`, with the text that they were missing. None if there is no OCR model."""
        if not (readers := self._peers.of_kind("ocr")):
            return None
        data = await asyncio.to_thread(path.read_bytes)
        key = request.owner, await asyncio.to_thread(lambda: hashlib.sha256(data).digest())
        read, count = dict(self._kept.get(key, ({}, 0))[0]), FIRST_ROUND
        unread = [index for index, page in enumerate(pages) if page.missing and index not in read]
        while unread:
            _check_length(request, context, read)
            for page in await readers[0].read(data, unread[:count], request.id):
                flags = page["finish_reason"] != "stop", page.get("outcome") == "error"
                read[page["index"]] = _Page(page["markdown"], *flags)
            self._keep(key, read)
            unread, count = unread[count:], 2 * count
        self._keep(key, read)
        flagged = [str(index + 1) for index in sorted(read) if read[index].is_flagged]
        if flagged := [*filter(None, request.reply_headers.get(HEADER, "").split(", ")), *flagged]:
            request.reply_headers[HEADER] = ", ".join(flagged[:PAGES_IN_HEADER])
        return [
            PageText(read[index].markdown) if index in read and read[index].markdown else page
            for index, page in enumerate(pages)
        ]

    def _keep(self, key: tuple[str, bytes], read: dict[int, _Page]) -> None:
        self._kept.pop(key, None)
        self._kept[key] = {i: page for i, page in read.items() if not page.has_failed}, _size(read)
        size = sum(size for _, size in self._kept.values())
        while size > KEPT_CHARACTERS or len(self._kept) > KEPT_DOCUMENTS:
            size -= self._kept.pop(next(iter(self._kept)))[1]


def _size(read: dict[int, _Page]) -> int:
    return sum(len(page.markdown) for page in read.values())


def _check_length(request: ApiRequest, context: int | None, read: dict[int, _Page]) -> None:
    body = request.body
    is_cut = body.get("truncate_prompt_tokens") or body.get("truncation") == "auto"
    if context and not is_cut and _size(read) > CHARACTERS_PER_TOKEN * context:
        raise invalid(
            f"This model's maximum context length is {context} tokens, and the prompt is too "
            f"long: the scan's first {len(read)} pages have {_size(read):,} characters. Send "
            "fewer pages.",
            code=TOO_LONG,
        )
