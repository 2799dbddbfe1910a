"""Has the OCR model on the same port read scanned pages for a model that reads only text."""

import asyncio
import hashlib
from pathlib import Path

from galley.server.core.peers import Peers
from galley.server.core.request import ApiRequest
from galley.server.documents.text import PageText

# The pages, from 1, that the OCR model did not finish or is in doubt about.
HEADER = "x-galley-flagged-pages"
PAGES_IN_HEADER = 100
# A conversation sends its files again with each turn, so the latest readings are kept.
KEPT_CHARACTERS = 16_000_000
KEPT_DOCUMENTS = 1024

# For each page's index: its Markdown, and whether it is flagged.
_Reading = dict[int, tuple[str, bool]]


class Scans:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._kept: dict[tuple[str, bytes], tuple[_Reading, int]] = {}

    async def read(
        self, request: ApiRequest, path: Path, pages: list[PageText]
    ) -> list[PageText] | None:
        """`pages`, with the text that they were missing. None if there is no OCR model."""
        if not (readers := self._peers.of_kind("ocr")):
            return None
        data = await asyncio.to_thread(path.read_bytes)
        key = request.owner, await asyncio.to_thread(lambda: hashlib.sha256(data).digest())
        wanted = [index for index, page in enumerate(pages) if page.missing]
        reading, _ = self._kept.pop(key, ({}, 0))
        lasting = dict(reading)
        try:
            if unread := [index for index in wanted if index not in reading]:
                for page in await readers[0].read(data, unread, request.id):
                    reading[page["index"]] = page["markdown"], page["finish_reason"] != "stop"
                    if page.get("outcome") != "error":  # That may pass.
                        lasting[page["index"]] = reading[page["index"]]
        finally:
            self._keep(key, lasting)
        earlier = request.reply_headers.get(HEADER, "").split(", ")
        flagged = [*filter(None, earlier), *(str(i + 1) for i in wanted if reading[i][1])]
        if flagged:
            request.reply_headers[HEADER] = ", ".join(flagged[:PAGES_IN_HEADER])
        return [
            PageText(reading[index][0]) if page.missing and reading[index][0] else page
            for index, page in enumerate(pages)
        ]

    def _keep(self, key: tuple[str, bytes], reading: _Reading) -> None:
        self._kept[key] = reading, sum(len(text) for text, _ in reading.values())
        size = sum(size for _, size in self._kept.values())
        while size > KEPT_CHARACTERS or len(self._kept) > KEPT_DOCUMENTS:
            size -= self._kept.pop(next(iter(self._kept)))[1]
