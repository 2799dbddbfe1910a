"""The front's routes: those about all the models, and the way to one of them."""

import asyncio

from fastapi import APIRouter, Response
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from galley import __version__
from galley.server.core.errors import unavailable
from galley.server.core.limits import Limits
from galley.server.core.settings import Settings
from galley.server.core.types import Json
from galley.server.http.app import Routes
from galley.server.http.middleware.keys import MODELS_PROBE
from galley.server.http.replies import json_reply, route_path
from galley.server.http.routes import health, models
from galley.server.http.state import ServerState
from galley.server.several import link, metrics
from galley.server.several.choice import Choice
from galley.server.several.forwarding import Forwarder
from galley.server.several.member import ANSWER_SECONDS, Member
from galley.server.several.routing import Router, is_for_a_model


class FrontRoutes:
    def __init__(
        self, members: list[Member], state: ServerState, settings: Settings, limits: Limits
    ) -> None:
        self.forwarder = Forwarder()
        self._members = members
        self._choice = Choice(members)
        self._router = Router(self._choice, state.store, limits)
        own = APIRouter()
        own.get("/v1/models")(self._list_models)
        own.get("/v1/models/{model:path}")(self._retrieve_model)
        own.get("/v1/recipe")(self._recipe)
        own.get("/version")(self._version)
        own.get("/metrics")(self._metrics)
        own.get(MODELS_PROBE)(self._probe)
        self._others = Routes(state, settings, own)
        self.paths = self._others.paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_for_a_model(scope["method"], route_path(scope)):
            return await self._others(scope, receive, send)
        self._require_loaded()
        request = Request(scope, receive)
        body = await request.body() if scope["method"] == "POST" else b""
        member = await self._router.member_for(request, body)
        await self.forwarder.forward(member, scope, body, send)

    async def _list_models(self, request: Request) -> Response:
        self._require_loaded()
        return models.listing(
            request, [card for member in self._members for card in _cards(member)]
        )

    async def _retrieve_model(self, model: str, request: Request) -> Response:
        self._require_loaded()
        cards = _cards(self._choice.find(model))
        return json_reply(models.for_client(request, next(c for c in cards if c["id"] == model)))

    async def _recipe(self, model: str = "") -> Response:
        self._require_loaded()
        members = [self._choice.find(model)] if model else self._members
        await asyncio.gather(*(member.refresh() for member in members if member.status == "ready"))
        recipes = [member.facts.recipe for member in members]
        return json_reply(recipes[0] if model else {"object": "list", "data": recipes})

    async def _version(self) -> Response:
        self._require_loaded()
        return json_reply({"version": self._members[0].facts.version, "galley": __version__})

    async def _metrics(self) -> Response:
        ready = [member for member in self._members if member.status == "ready"]
        asked = (link.get(member.socket, "/metrics", ANSWER_SECONDS) for member in ready)
        pages = zip(ready, await asyncio.gather(*asked), strict=True)
        named = {member.name: page for member, page in pages if page}
        page = await asyncio.to_thread(lambda: metrics.merge(health.scrape(), named))
        return Response(page, media_type=health.METRICS_TYPE)

    async def _probe(self) -> Response:
        statuses = {member.name: member.status for member in self._members}
        status = 200 if set(statuses.values()) == {"ready"} else 503
        return json_reply({"models": statuses}, status=status)

    def _require_loaded(self) -> None:
        if loading := [member.name for member in self._members if member.status == "loading"]:
            raise unavailable(f"The server is still loading {', '.join(loading)}.")


def _cards(member: Member) -> list[Json]:
    more = {"tasks": member.facts.tasks, "status": member.status}
    return [card | more for card in member.facts.cards]
