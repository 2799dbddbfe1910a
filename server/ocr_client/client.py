"""Calls a running server's `/v1/ocr`, and retries while it is busy or restarting."""

import asyncio
import contextlib
import io
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx

from galley.server.ocr.schema import OcrPage, OcrResponse

RETRY_SECONDS = 300.0
_RETRY_STATUSES = (408, 429, 502, 503, 504)
# An error in any other parameter would also fail the next file.
_FILE_PARAMS = ("document", "file", "pages")


class ServerError(Exception):
    """No file can be read through this server."""


class FileRefusedError(Exception):
    """The server would not read this file."""


class FileTooLargeError(FileRefusedError):
    """The server, or a proxy in front of it, refuses an upload of this size."""


class Client:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        model: str | None,
        image_mode: str | None,
        on_retry: Callable[[str], None],
    ) -> None:
        """`on_retry` is called with a message that says why the client waits."""
        self._on_retry = on_retry
        self._model = model
        self._last_cause: str | None = None
        self._url = re.sub(r"(/v1(/ocr)?)?/*$", "", url if "://" in url else f"http://{url}")
        self._fields = {"include_image_base64": "true", "include_blocks": "true"}
        if image_mode:
            self._fields["image_mode"] = image_mode
        self._http = httpx.AsyncClient(
            headers=[(b"Authorization", f"Bearer {api_key}".encode())] if api_key else None,
            # A page may be queued for a long time, so there is no read timeout.
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def model(self) -> str:
        """The chosen model, or the first for OCR. Later calls name it, in case of a restart."""

        async def ask() -> httpx.Response:
            try:
                return await self._http.get(f"{self._url}/v1/models", timeout=30)
            except (httpx.HTTPError, httpx.InvalidURL, OverflowError) as error:
                raise ServerError(
                    f"No server answers at {self._url} ({_cause(error)}). Start one with "
                    "`galley serve ibm-granite/granite-docling-258M`, or give its --url."
                ) from None

        if (response := await self._with_retries(ask)).is_error:
            raise ServerError(_read_error(response)[0])
        try:
            cards = response.json()["data"]
            readers = [card for card in cards if card.get("capabilities", {}).get("ocr")]
            self._fields["model"] = self._model or str((readers or cards)[0]["id"])
            return self._fields["model"]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ServerError(f"What answers at {self._url} is not Galley. Check --url.") from None

    async def convert(self, document: Path) -> bytes:
        """An Office file as a PDF."""
        fields = {"model": self._fields["model"]}
        return (await self._upload("/v1/ocr/convert", document, fields)).content

    async def read(self, document: Path | bytes, indices: list[int]) -> list[OcrPage]:
        fields = self._fields | {"pages": ",".join(map(str, indices))}
        response = await self._upload("/v1/ocr", document, fields)
        with contextlib.suppress(ValueError):
            pages = OcrResponse.model_validate_json(response.content).pages
            if [page.index for page in pages] == indices:
                return pages
        raise ServerError(f"The reply from {self._url} is not Galley's. Check --url.")

    async def _upload(
        self, route: str, document: Path | bytes, fields: dict[str, str]
    ) -> httpx.Response:
        async def post() -> httpx.Response:
            with io.BytesIO(document) if isinstance(document, bytes) else document.open("rb") as f:
                files = {"file": ("document", f)}
                return await self._http.post(self._url + route, data=fields, files=files)

        if not (response := await self._with_retries(post)).is_error:
            return response
        message, param = _read_error(response)
        if response.status_code == 413 and param != "document":
            raise FileTooLargeError(message)
        if response.status_code in (413, 500) or param in _FILE_PARAMS:
            raise FileRefusedError(message)
        if response.status_code == 404 and param is None and route.endswith("/convert"):
            raise FileRefusedError("This server reads no Office files. Upgrade its Galley.")
        raise ServerError(message)

    async def _with_retries(self, send: Callable[[], Awaitable[httpx.Response]]) -> httpx.Response:
        waited, pause = 0.0, 0.5
        while True:
            try:
                if (response := await send()).status_code not in _RETRY_STATUSES:
                    return response
                cause = _read_error(response)[0]
            except httpx.TransportError as error:
                cause = f"The connection to {self._url} failed ({_cause(error)})."
            if waited >= RETRY_SECONDS:
                raise ServerError(cause)
            if cause != self._last_cause:
                self._last_cause = cause
                self._on_retry(f"{cause} Trying again for {RETRY_SECONDS:g} seconds.")
            await asyncio.sleep(pause)
            waited, pause = waited + pause, min(pause * 2, 15)


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__


def _read_error(response: httpx.Response) -> tuple[str, str | None]:
    if response.status_code == 401:
        return "The server wants a valid key: give --api-key or set GALLEY_API_KEY.", None
    try:
        error = response.json()["error"]
        return str(error["message"]), error.get("param")
    except (ValueError, LookupError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason_phrase}.", None
