"""The other models on the same port, as one model's server calls them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import httpx
import orjson

from galley.server.core import shares
from galley.server.core.admission import IN_BATCH
from galley.server.core.errors import ApiError, unavailable
from galley.server.core.types import Json

# The front writes it beside the sockets, once every model has loaded.
FILE = "peers.json"
# Headers that only the front and other models may send.
OWNER, CLIENT, IN_A_BATCH = b"x-galley-owner", b"x-galley-client", b"x-galley-batch"


def model_down(name: str) -> ApiError:
    message = f"The model {name} has failed and is being restarted. Try again shortly."
    return unavailable(message, "model_unavailable")


@dataclass(frozen=True)
class Peer:
    name: str
    socket: str
    kind: Literal["ocr", "chat"]
    max_images: int = 0

    async def chat(self, body: Json, request_id: str) -> Json:
        """One unstreamed chat completion."""
        return await self._post("/v1/chat/completions", request_id, json=body)

    async def read(self, document: bytes, pages: list[int], request_id: str) -> list[Json]:
        """These pages, counted from 0, as /v1/ocr gives them."""
        form = {"data": {"pages": ",".join(map(str, pages))}, "files": {"file": document}}
        return list((await self._post("/v1/ocr", request_id, **form))["pages"])

    async def _post(self, path: str, request_id: str, **content: Any) -> Json:
        headers = {b"x-request-id": request_id.encode()}
        if IN_BATCH.get():
            headers[IN_A_BATCH] = b"1"
        # There is no TLS here, and loading the certificates would block the loop.
        transport = httpx.AsyncHTTPTransport(uds=self.socket, verify=False)
        try:
            async with httpx.AsyncClient(transport=transport, timeout=None) as client:
                reply = await client.post(f"http://localhost{path}", headers=headers, **content)
        except httpx.TransportError:
            raise model_down(self.name) from None
        data: Json = orjson.loads(reply.content)
        if reply.is_error:
            message, code = data["error"]["message"], data["error"]["code"]
            if reply.status_code >= 500:  # Otherwise it would read as the asking model's failure.
                message = f"{self.name}: {message}"
            wait = {key: value for key, value in reply.headers.items() if key == "retry-after"}
            raise ApiError(reply.status_code, message, code=code, headers=wait)
        return data


class Peers:
    def __init__(self, socket: str | None) -> None:
        """`socket` is this server's, if it is one of several."""
        self._file = Path(socket or ".").parent / FILE
        self._known: list[Json] | None = None if socket else []

    def of_kind(self, kind: Literal["ocr", "chat"]) -> list[Peer]:
        """In the order in which they were named."""
        if self._known is None:
            self._known = shares.read(self._file)
        if self._known is None:  # A stored batch runs as soon as its own model has loaded.
            raise unavailable("The other models are still loading.")
        return [Peer(**peer) for peer in self._known if peer["kind"] == kind]
