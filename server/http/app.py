"""The ASGI app: the middlewares in their order, then the routes."""

from dataclasses import replace

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from galley import __version__
from galley.server.apis import APIS
from galley.server.core.admission import Admission
from galley.server.core.errors import ApiError, invalid
from galley.server.core.settings import Settings
from galley.server.guards.settings import GuardSettings, is_loopback
from galley.server.http.middleware.access_log import AccessLog
from galley.server.http.middleware.admission import Admit
from galley.server.http.middleware.behind_front import BehindFront
from galley.server.http.middleware.body import ReadBody
from galley.server.http.middleware.disconnect import CancelOnDisconnect
from galley.server.http.middleware.errors import RenderErrors
from galley.server.http.middleware.headers import CheckHeaders
from galley.server.http.middleware.keys import Keys, RequireKey
from galley.server.http.middleware.origins import CheckOrigin
from galley.server.http.middleware.request_id import RequestId
from galley.server.http.page import routes as page
from galley.server.http.replies import route_path
from galley.server.http.routes import (
    batch_jobs,
    batches,
    controls,
    document,
    files,
    health,
    models,
    ocr,
)
from galley.server.http.routes.generation import ApiRoute
from galley.server.http.routes.responses import router as stored_responses
from galley.server.http.state import ServerState


def create_app(
    state: ServerState, admission: Admission, settings: Settings, guards: GuardSettings
) -> ASGIApp:
    """It answers probes at once, and the rest when `state.gateway` has been set."""
    routes = Routes(state, settings)
    if not settings.behind_front:
        return guarded(routes, routes.paths, admission, settings, guards)
    # The front has checked the key and the origin, and removed their headers.
    guards = replace(guards, api_keys=(), api_key_file=None, allowed_origins=())
    return BehindFront(guarded(routes, routes.paths, admission, settings, guards), state)


def guarded(
    app: ASGIApp, paths: list[str], admission: Admission, settings: Settings, guards: GuardSettings
) -> ASGIApp:
    keys = Keys(guards.api_keys, guards.api_key_file)
    loopback = not settings.uds and is_loopback(settings.host)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=guards.allowed_origins,
        allow_methods=guards.allowed_methods,
        allow_headers=guards.allowed_headers,
        allow_credentials=guards.allow_credentials,
        expose_headers=("x-request-id", "retry-after", "*"),
    )
    middlewares = [
        Middleware(RequestId),
        Middleware(AccessLog, paths),
        Middleware(CheckOrigin, guards, loopback, keys.required),
        *([cors] if guards.allowed_origins else []),
        Middleware(RenderErrors),
        Middleware(CheckHeaders),
        Middleware(RequireKey, keys),
        Middleware(Admit, admission),
        Middleware(CancelOnDisconnect),
        Middleware(ReadBody, guards.limits),
    ]
    for middleware, args, keywords in reversed(middlewares):
        app = middleware(app, *args, **keywords)
    return app


class Routes:
    def __init__(self, state: ServerState, settings: Settings, *first: APIRouter) -> None:
        """The routes in `first` replace those with the same paths."""
        keep_alive = settings.sse_keep_alive_interval
        self._apis = {path: ApiRoute(api, state, keep_alive) for path, api in APIS.items()}
        app = FastAPI(title="Galley", version=__version__, openapi_url=None, redirect_slashes=False)
        app.state.server, app.state.document = state, None
        app.state.keep_alive = keep_alive
        app.add_exception_handler(RequestValidationError, _bad_query)
        app.add_exception_handler(HTTPException, _no_route)
        app.add_exception_handler(Exception, _reraise)
        routers = [*first, health.router, models.router, ocr.router, stored_responses]
        routers += [files.router, batches.router, batch_jobs.router, controls.router]
        if not settings.disable_fastapi_docs:
            routers += [document.router, page.make_router()]
        for router in routers:
            app.include_router(router)
        for path, route in self._apis.items():
            app.routes.append(Route(path, route, methods=["POST"]))  # for the 405
        self._others = app
        self.paths = [getattr(route, "path", "") for route in app.routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._apis.get(route_path(scope)) if scope["method"] == "POST" else None
        await (route or self._others)(scope, receive, send)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = route_path(request.scope)
    code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code)
    if error.status_code == 405:
        hint = f"It takes {(error.headers or {}).get('Allow')}."
    elif path.startswith("/v1/v1/"):
        hint = "This client adds /v1 itself, so leave it out of the base URL."
    elif any(getattr(route, "path", "") == f"/v1{path}" for route in request.app.routes):
        hint = "End the base URL with /v1."
    else:
        hint = "Galley does not serve it; /docs lists the routes."
    message = f"{error.detail}: {request.method} {request.scope['path']}. {hint}"
    raise ApiError(error.status_code, message, code=code, headers=error.headers)


async def _bad_query(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    raise invalid(f"`{first['loc'][-1]}`: {first['msg']}.", param=first["loc"][-1])


async def _reraise(request: Request, error: Exception) -> Response:
    """Leaves it to RenderErrors. FastAPI would send a 500 in plain text first."""
    raise error
