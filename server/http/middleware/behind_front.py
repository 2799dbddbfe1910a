"""In the server of one of several models. Only the front and the others can reach its socket."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from galley.server.core import peers
from galley.server.core.admission import IN_BATCH
from galley.server.core.tasks import TASKS
from galley.server.core.types import Json
from galley.server.http.middleware.headers import headers_of
from galley.server.http.replies import json_reply, route_path
from galley.server.http.routes.models import cards_of
from galley.server.http.state import ServerState

# The front asks for it once the model has loaded, and never passes it on.
FACTS = "/facts"


@dataclass
class BehindFront:
    app: ASGIApp
    state: ServerState

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if route_path(scope) == FACTS and self.state.gateway is not None:
            return await json_reply(await self._facts())(scope, receive, send)
        headers = headers_of(scope)
        scope["state"]["owner"] = headers.get(peers.OWNER, b"").decode()
        if client := headers.get(peers.CLIENT):
            scope["client"] = (client.decode("latin-1"), 0)
        IN_BATCH.set(peers.IN_A_BATCH in headers)
        await self.app(scope, receive, send)

    async def _facts(self) -> Json:
        gateway, controls = self.state.loaded(), self.state.controls
        backend = gateway.backend
        tasks = [task for task in TASKS if task in backend.facts.tasks]
        return {
            "cards": await cards_of(gateway),
            "tasks": tasks if self.state.ocr is None else ["ocr", *tasks],
            "controls": sorted(controls.enabled) if controls else [],
            "can_chat": backend.can_chat,
            "max_images": backend.facts.max_images,
            "recipe": gateway.describe(),
            "version": backend.version,
        }
