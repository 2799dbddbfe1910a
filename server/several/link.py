"""One request to a model's server, on a connection of its own. Closing it cancels the work.

httpx would parse each token's chunk in Python.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import httptools

Headers = list[tuple[bytes, bytes]]
_READ_BYTES = 1 << 16


class Reply:
    """Its methods raise OSError if the server goes away."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.status = 0
        self.headers: Headers = []
        self.is_complete = False
        self._reader = reader
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []

    async def begin(self) -> None:
        while not self.status:
            await self._receive()

    async def read(self) -> bytes:
        """What has arrived of the body since the last call."""
        while not self._pieces and not self.is_complete:
            await self._receive()
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    async def _receive(self) -> None:
        if not (data := await self._reader.read(_READ_BYTES)):
            raise ConnectionResetError
        self._parser.feed_data(data)

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        self.is_complete = True


@contextlib.asynccontextmanager
async def request(
    socket: Path,
    method: str,
    target: bytes,
    headers: Iterable[tuple[bytes, bytes]] = ((b"host", b"localhost"),),
    body: bytes = b"",
) -> AsyncIterator[Reply]:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        head = b"%b %b HTTP/1.1\r\ncontent-length: %d\r\n" % (method.encode(), target, len(body))
        lines = b"".join(b"%b: %b\r\n" % header for header in headers)
        # With no wait for the body to go, since a refusal may come before it has been read.
        writer.writelines((head + lines + b"\r\n", body))
        reply = Reply(reader)
        await reply.begin()
        yield reply
    finally:
        writer.transport.abort()


async def get(socket: Path, path: str, seconds: float) -> bytes | None:
    """The body, whatever its status. None if there is no answer."""
    try:
        async with asyncio.timeout(seconds), request(socket, "GET", path.encode()) as reply:
            pieces = [await reply.read()]
            while not reply.is_complete:
                pieces.append(await reply.read())
            return b"".join(pieces)
    except OSError:
        return None
