"""Serves the page. These routes need no model, so it can say that one is loading."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Request, Response

from galley.server.core.errors import ApiError, invalid
from galley.server.documents.pool import WorkerError, WorkerPool
from galley.server.http.page import markdown

MAX_BYTES = 200_000
_SECONDS = 20.0
_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {"/": _STATIC / "index.html", "/docs": _STATIC / "docs.html"} | {
    f"/static/{path.name}": path
    for path in _STATIC.iterdir()
    if path.suffix in _TYPES.keys() - {".html"}
}
_HEADERS = {
    # With no trusted type allowed, the browser refuses to parse any string as HTML or as script.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def make_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for route, path in FILES.items():
        router.add_api_route(route, _file(path), methods=["GET", "HEAD"])
    # Some text takes the parser seconds, so it runs in a process that starts at the first use.
    workers = WorkerPool(1, _SECONDS)

    @router.post("/page/markdown")
    async def render(request: Request, html: bool = False) -> Response:
        """The body is the text itself."""
        if len(body := await request.body()) > MAX_BYTES:
            raise ApiError(413, f"The page renders at most {MAX_BYTES:,} bytes.", code="too_large")
        try:
            tree = await workers.run(markdown.tree, body.decode(errors="replace"), html)
        except WorkerError:
            raise invalid("The text is too involved to render.") from None
        return Response(tree, media_type="application/json")

    return router


def _file(path: Path) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[path.suffix])

    return serve
