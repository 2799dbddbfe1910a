"""From a request to the gateway, and from its result to a JSON reply or an event stream."""

import contextlib
from typing import TYPE_CHECKING, Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from galley.server.call import RESEND, SMALL_BODY, Call, Events
from galley.server.errors import ApiError
from galley.server.guards.body import read_json
from galley.server.listener import WRITE

if TYPE_CHECKING:
    from galley.server.gateway import Gateway


def gateway_of(request: Request) -> "Gateway":
    gateway: Gateway | None = request.app.state.gateway
    if gateway is None:
        message = "The model is still loading."
        raise ApiError(503, message, code="unavailable", headers={"Retry-After": "5"})
    return gateway


def json_reply(data: Any, headers: dict[str, str] | None = None) -> Response:
    body = orjson.dumps(data, default=str, option=orjson.OPT_NON_STR_KEYS)
    return Response(body, headers=headers, media_type="application/json")


async def answer(kind: str, request: Request) -> Response:
    try:
        return await _answer(kind, request)
    except ApiError as error:
        if error.code != RESEND:
            raise
    return await _answer(kind, request)


async def _answer(kind: str, request: Request) -> Response:
    gateway = gateway_of(request)
    body = await read_json(request, gateway.guards.limits)
    small = len(await request.body()) < SMALL_BODY
    call = Call(request.scope["state"]["request_id"], request, small=small)
    result = await gateway.handle(kind, body, call)
    if isinstance(result, dict):
        return json_reply(result, call.headers)
    # Hold the headers back until the engine has answered, so that a refusal has its real status.
    opening = b""
    async for data in result:
        opening += data
        if call.started:
            break
    return EventStream(kind, opening, result, call)


class EventStream(Response):
    media_type = "text/event-stream"
    status_code = 200

    def __init__(self, kind: str, opening: bytes, events: Events, call: Call) -> None:
        self._kind = kind
        self._opening = opening
        self._events = events
        self._call = call
        self.background = None
        # The second header stops nginx from buffering the stream.
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"} | call.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        async with contextlib.aclosing(self._events) as events:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._opening, "more_body": True})
            self._call.write = scope.get(WRITE)
            try:
                async for data in events:
                    if data:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            except ApiError as error:
                scope["state"]["error"] = error
                last = self._error_event(error, scope["path"])
            finally:
                self._call.write = None
        await send({"type": "http.response.body", "body": last})

    def _error_event(self, error: ApiError, path: str) -> bytes:
        body = error.body(path)
        if self._kind == "messages":
            return b"event: error\ndata: %b\n\n" % orjson.dumps(body)
        if self._kind == "responses":
            # Its schema wants the fields at the top; the SDK raises on a nested `error`.
            event = body | body["error"] | {"type": "error", "sequence_number": self._call.events}
            return b"event: error\ndata: %b\n\n" % orjson.dumps(event)
        return b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(body)
