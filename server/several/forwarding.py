"""Passes a request to a model's server, and its reply back as it comes."""

import asyncio
from urllib.parse import quote

from starlette.types import Scope, Send

from galley.server.apis import APIS, CHAT
from galley.server.core import peers
from galley.server.core.errors import ApiError, unavailable
from galley.server.http.connection import connection_of
from galley.server.http.replies import route_path
from galley.server.http.routes.controls import GROUPS
from galley.server.several import link
from galley.server.several.member import Member

_OF_THE_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"x-request-id", b"date"}
_NOT_PASSED = _OF_THE_CONNECTION | {b"content-length", b"expect", b"upgrade", b"te", b"trailer"}
# The front has checked the key and the origin, and no client may say who it is.
_NOT_PASSED |= {b"authorization", b"x-api-key", b"origin"}
_NOT_PASSED |= {peers.OWNER, peers.CLIENT, peers.IN_A_BATCH}
_SHUT_DOWN = "The server shut down before this request had finished."


class Forwarder:
    def __init__(self) -> None:
        self._deadlines: set[asyncio.Timeout] = set()

    def end_all(self) -> None:
        for deadline in self._deadlines:
            deadline.reschedule(0)

    async def forward(self, member: Member, scope: Scope, body: bytes, send: Send) -> None:
        if member.status != "ready":
            raise peers.model_down(member.name)
        answer, deadline = _Answer(scope, send), asyncio.timeout(None)
        # The model's server logs and counts it, since only that knows how a stream ended.
        scope["state"]["passed_on"] = True
        try:
            async with deadline:
                self._deadlines.add(deadline)
                call = link.request(member.socket, scope["method"], *_head(scope), body)
                async with call as reply:
                    if GROUPS.get(route_path(scope)) == "lora":
                        await member.refresh()
                    await answer.copy(reply)
        except OSError:
            self._deadlines.discard(deadline)
            error = unavailable(_SHUT_DOWN) if deadline.expired() else peers.model_down(member.name)
            del scope["state"]["passed_on"]
            await answer.fail(error)
        finally:
            self._deadlines.discard(deadline)


class _Answer:
    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._has_begun = self._is_stream = False
        self._events = 0
        self._unfinished = bytearray()  # of an event

    async def copy(self, reply: link.Reply) -> None:
        data = await reply.read()
        headers = [header for header in reply.headers if header[0] not in _OF_THE_CONNECTION]
        self._is_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        self._has_begun = True
        await self._send(
            {"type": "http.response.start", "status": reply.status, "headers": headers}
        )
        while not reply.is_complete:
            if whole := self._whole_events(data) if self._is_stream else data:
                await self._send({"type": "http.response.body", "body": whole, "more_body": True})
            data = await reply.read()
        await self._send({"type": "http.response.body", "body": bytes(self._unfinished) + data})

    async def fail(self, error: ApiError) -> None:
        if not self._has_begun:
            raise error
        self._scope["state"]["error"] = error
        if self._is_stream:
            event = APIS.get(route_path(self._scope), CHAT).error_event(error, self._events)
            await self._send({"type": "http.response.body", "body": event})
        else:
            connection_of(self._scope).transport.abort()

    def _whole_events(self, data: bytes) -> bytes:
        """So that an error event can follow at any moment."""
        held = self._unfinished
        searched = max(len(held) - 1, 0)
        held += data
        if (end := held.rfind(b"\n\n", searched)) < 0:
            return b""
        events = bytes(held[: end + 2])
        del held[: end + 2]
        self._events += events.count(b"\ndata: ")  # Only events with a name line are numbered.
        return events


def _head(scope: Scope) -> tuple[bytes, link.Headers]:
    state, query = scope["state"], scope["query_string"]
    headers = [header for header in scope["headers"] if header[0] not in _NOT_PASSED]
    headers.append((b"x-request-id", state["request_id"].encode()))
    headers.append((peers.OWNER, state.get("owner", "").encode()))
    if scope["client"]:
        headers.append((peers.CLIENT, quote(scope["client"][0], ":%").encode()))
    return route_path(scope).encode() + (b"?" + query if query else b""), headers
