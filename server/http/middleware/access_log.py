"""Counts and logs each request once it has ended."""

import logging
import re
import time
from collections.abc import Awaitable, Iterable

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from galley.server.core import metrics
from galley.server.core.errors import ApiError
from galley.server.core.logs import field_name
from galley.server.http.acceptor import PROBES
from galley.server.http.middleware.headers import headers_of
from galley.server.http.replies import route_path

logger = logging.getLogger("galley.access")

CLIENT_LEFT = 499
_UNPRINTABLE = re.compile(rb'[^ -~]|"')


class AccessLog:
    def __init__(self, app: ASGIApp, paths: Iterable[str]) -> None:
        """Only the routes' `paths` are logged: any other is the client's text."""
        self._app = app
        self._fixed = {path for path in paths if "{" not in path}
        self._patterns = {
            re.sub(r"\{.*?\}", "{id}", path): compile_path(path)[0] for path in paths if "{" in path
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, path = time.perf_counter(), 500, route_path(scope)

        def note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            if path not in self._fixed:
                matches = (name for name, pattern in self._patterns.items() if pattern.match(path))
                path = next(matches, "other")
            error: ApiError | None = scope["state"].get("error")
            if error is not None:
                status = error.status  # A stream may have failed after its 200.
            elif scope["state"].get("client_left"):
                status = CLIENT_LEFT
            client = scope["client"][0] if scope["client"] else None
            agent = headers_of(scope).get(b"user-agent", b"") if error else b""
            seconds = time.perf_counter() - started
            if "passed_on" not in scope["state"]:  # to one of several models, which records it
                record(scope["method"], path, status, seconds, error, client, agent)


def record(
    method: str,
    route: str,
    status: int,
    seconds: float,
    error: ApiError | None = None,
    client: str | None = None,
    agent: bytes = b"",
) -> None:
    requests, duration = metrics.of_request(route, status)
    requests.inc()
    # Refusals take no time, and would make an overloaded server look fast.
    if status < 400:
        duration.observe(seconds)
    code = None if error is None else error.code
    if error is not None and route not in PROBES and (status < 500 or status == 503):
        metrics.REFUSALS.labels(code or "other").inc()
    level = logging.DEBUG if route in PROBES or route == "/metrics" else logging.INFO
    if logger.isEnabledFor(level):
        # An error's message is never logged, since it quotes the client.
        fields = {"method": method, "route": route, "status": status, "seconds": round(seconds, 4)}
        fields |= {"client": client, "code": code}
        cause = f" {code}" if code else ""
        if error is not None and error.param:
            fields["param"] = name = field_name(error.param)
            cause += f" in `{name}`"
        if agent:
            fields["user_agent"] = name = _UNPRINTABLE.sub(b"?", agent[:120]).decode()
            cause += f' from "{name}"'
        arguments = (method, route, status, seconds, cause)
        logger.log(level, "%s %s %d %.3f s%s", *arguments, extra={"fields": fields})
