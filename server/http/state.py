"""What the routes know of the server."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, cast

from starlette.requests import Request

from galley.server.batches.runner import Runner
from galley.server.core.errors import unavailable
from galley.server.core.limits import Limits
from galley.server.gateway import Gateway
from galley.server.guards.ignored import IgnoredFields
from galley.server.ocr.service import OcrService
from galley.server.store.store import Store

if TYPE_CHECKING:
    from galley.server.engine.startup.controls import Controls

Status = Literal["loading", "ready", "draining", "failed"]


@dataclass
class ServerState:
    status: Status = "loading"
    store: Store = field(default_factory=Store)
    # For uploads, which the front of several models takes with no gateway.
    limits: Limits = field(default_factory=Limits)
    ignored: IgnoredFields = field(default_factory=lambda: IgnoredFields(refuse=False))
    # Set once the model has loaded.
    gateway: Gateway | None = None
    ocr: OcrService | None = None
    batches: Runner | None = None
    controls: "Controls | None" = None

    def loaded(self) -> Gateway:
        if self.gateway is None:
            raise unavailable("The model is still loading.")
        return self.gateway


def state_of(request: Request) -> ServerState:
    return cast(ServerState, request.app.state.server)


def owner_of(request: Request) -> str:
    """Whom stored objects belong to. On a server without keys, everyone is the same owner."""
    return str(request.scope["state"].get("owner", ""))
