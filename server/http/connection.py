"""One client's connection: uvicorn's protocol with deadlines, bounds and direct writes.

Stock uvicorn waits for ever for a request's headers, keeps headers of any size, and holds a reply
for as long as the client does not read it.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from galley.server.core import metrics
from galley.server.core.limits import Limits

HEADER_BYTES = 64 * 1024
PIPELINED_REQUESTS = 64
# Deadlines are polled, so that a streamed chunk costs nothing.
POLLS_PER_DEADLINE = 8
_IN_SCOPE = "galley.connection"


def connection_of(scope: Scope) -> "Connection":
    return cast(Connection, scope[_IN_SCOPE])


class Connection(HttpToolsProtocol):
    # Called if the client leaves before its reply is complete.
    on_disconnect: Callable[[], object] | None = None
    _unparsed = 0
    _unsent = 0
    _unread_for = 0.0
    _idle_for = 0.0
    # With pipelining, uvicorn's `cycle` is the last request read, not the one being answered.
    _answering: Any = None

    def __init__(self, limits: Limits, *args: Any) -> None:
        super().__init__(*args)
        self._limits = limits
        self._period = min(limits.read_seconds, limits.write_seconds) / POLLS_PER_DEADLINE

    @property
    def is_lost(self) -> bool:
        return bool(self._answering.disconnected)

    def write_chunk(self, data: bytes) -> bool:
        """Send part of a reply past the ASGI stack, unless the client is behind."""
        if self.flow.write_paused or self.transport.is_closing():
            return False
        if data:
            chunked = self._answering.chunked_encoding
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
        return True

    def send_headers_with_body(self) -> None:
        """Make this reply's first two writes one packet."""
        self._answering.transport = _JoinedWrites(self._answering)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._period, self._poll)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._answering is not None and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
            if self.on_disconnect is not None:
                self.on_disconnect()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        # Twice the bound, so that most oversized headers get the middleware's explanation.
        if self._unparsed > 2 * HEADER_BYTES:
            self._drop("headers_too_large")
        elif len(self.pipeline) > PIPELINED_REQUESTS:
            self._drop("too_many_pipelined")

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        self._idle_for = 0.0
        cast(Scope, self.scope)[_IN_SCOPE] = self
        super().on_headers_complete()
        if self.pipeline:
            # uvicorn stops reading here, and so would not see the client leave.
            self.flow.resume_reading()

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering, self.on_disconnect = cycle, None
        super()._start_asgi_task(cycle, app)

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # uvicorn stops reading after a large piece of body, even the last, and would then not see
        # the client leave.
        self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _poll(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        stuck = unsent > 0 and unsent == self._unsent
        self._unsent = unsent
        self._unread_for = self._unread_for + self._period if stuck else 0.0
        # Between requests uvicorn's keep-alive timer applies, until a first byte cancels it.
        answered = self.cycle is None or self.cycle.response_complete
        if answered and not unsent and self.timeout_keep_alive_task is None:
            self._idle_for += self._period
        if self._unread_for >= self._limits.write_seconds:
            self._drop("limit_write_seconds")
        elif self._idle_for > self._limits.read_seconds:
            self._drop("limit_read_seconds")
        else:
            self._timer = self.loop.call_later(self._period, self._poll)

    def _drop(self, cause: str) -> None:
        metrics.REFUSALS.labels(cause).inc()
        self.transport.abort()


class _JoinedWrites:
    """Replaces a reply's transport until its second write."""

    def __init__(self, cycle: Any) -> None:
        self._cycle = cycle
        self._transport = cycle.transport
        self._first = b""

    def write(self, data: bytes) -> None:
        if not self._first:
            self._first = data
            return
        self._cycle.transport = self._transport
        self._transport.write(self._first + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
