"""API keys, from flags and from a file that may be replaced while the server runs."""

import hashlib
import hmac
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

from galley.server.core.errors import ApiError, StartupError
from galley.server.documents.stored import SIGNED_PATH
from galley.server.http.acceptor import PROBES
from galley.server.http.middleware.headers import headers_of
from galley.server.http.page.routes import FILES
from galley.server.http.replies import route_path

logger = logging.getLogger(__name__)

REREAD_SECONDS = 5.0
MODELS_PROBE = "/health/models"
OPEN = frozenset({*PROBES, MODELS_PROBE, "/metrics", "/version", "/openapi.json", *FILES})


@dataclass
class RequireKey:
    app: ASGIApp
    keys: "Keys"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.keys.required and (scope["method"] == "POST" or not _is_open(route_path(scope))):
            scope["state"]["owner"] = self.keys.check(headers_of(scope))
        await self.app(scope, receive, send)


def _is_open(path: str) -> bool:
    return path in OPEN or SIGNED_PATH.fullmatch(path) is not None


class Keys:
    def __init__(self, keys: Iterable[str], file: Path | None) -> None:
        self._given = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._file = file
        self._from_file: list[bytes] = []
        self._read_at = time.monotonic()
        if file is not None:
            try:
                self._from_file = _read(file)
            except ValueError as error:
                fix = "Put one key on each line, or leave out --api-key-file."
                raise StartupError(f"{error} {fix}") from None
        self.required = bool(self._given or self._from_file)

    def check(self, headers: Mapping[bytes, bytes]) -> str:
        """Returns the key's name in the store, from which the key cannot be read."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token.strip()] if scheme.lower() == b"bearer" else []
        if b"x-api-key" in headers:
            offered.append(headers[b"x-api-key"])
        self._refresh()
        # Digests hide a key's length, and every key is tried, so the time says nothing.
        keys = self._given + self._from_file
        digests = map(_digest, offered)
        matched = [key for digest in digests for key in keys if hmac.compare_digest(digest, key)]
        if not matched:
            problem = "The API key is wrong." if offered else "This server needs an API key."
            raise ApiError(
                401,
                f"{problem} Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return _digest(b"galley store " + matched[0]).hex()

    def _refresh(self) -> None:
        if self._file is None or time.monotonic() - self._read_at < REREAD_SECONDS:
            return
        self._read_at = time.monotonic()
        try:
            self._from_file = _read(self._file)
        except ValueError as error:
            logger.error("%s Its earlier keys stay in force.", error)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _read(file: Path) -> list[bytes]:
    """Raises ValueError with a sentence for the operator."""
    try:
        lines = (line.strip() for line in file.read_text("utf-8-sig").splitlines())
        if keys := [_digest(line.encode()) for line in lines if line and not line.startswith("#")]:
            return keys
        reason = "it holds no key"
    except UnicodeError:  # Its message would quote a piece of a key.
        reason = "it is not UTF-8 text"
    except OSError as error:
        reason = error.strerror or str(error)
    raise ValueError(f"The key file {file} cannot be used: {reason}.")
