"""Finds the model in a request: in its JSON, its form, its query, or a batch's first lines."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from galley.server.apis import APIS
from galley.server.batches import lines
from galley.server.core.errors import ApiError
from galley.server.core.limits import Limits
from galley.server.core.types import Json
from galley.server.guards.body import parse_json
from galley.server.http.forms import is_form, read_form
from galley.server.http.replies import route_path
from galley.server.http.routes import batch_jobs, batches, ocr
from galley.server.http.routes.controls import GROUPS
from galley.server.http.state import owner_of
from galley.server.several.choice import Choice, any_of, only
from galley.server.several.member import Member
from galley.server.store import files
from galley.server.store.store import Store

_TASKS = {path: api.task for path, api in APIS.items()} | {
    getattr(route, "path", ""): "ocr" for route in ocr.router.routes
}
_BATCHES = {batches.router.prefix: "input_file_id", batch_jobs.router.prefix: "input_files"}
# How far into a batch its model is sought. Earlier lines may be broken.
BATCH_LINES = 100


def is_for_a_model(method: str, path: str) -> bool:
    """The front answers the rest itself, so stored objects outlive any model."""
    if method == "POST" and (path in _TASKS or path in _BATCHES):
        return True
    return method != "HEAD" and (path in GROUPS or path == "/openapi.json")


@dataclass(frozen=True)
class Router:
    choice: Choice
    store: Store
    limits: Limits

    async def member_for(self, request: Request, body: bytes) -> Member:
        path, choice = route_path(request.scope), self.choice
        if path in GROUPS:
            return self._controlled(path, request.query_params.get("model"))
        if path in _BATCHES:
            return await self._for_batch(request, await parse_json(body, self.limits), path)
        if path not in _TASKS:
            return any_of(choice.members)
        try:
            if _TASKS[path] == "ocr" and is_form(request):
                async with read_form(request, "") as (form, _):
                    name: Any = form.get("model")
            else:
                name = (await parse_json(body, self.limits)).get("model")
        except ApiError as error:
            if _TASKS[path] != "ocr" or error.status != 400 or not choice.able("ocr"):
                raise
            return any_of(choice.able("ocr"))  # Its refusal says how to upload.
        return choice.for_task(name, _TASKS[path], path)

    def _controlled(self, path: str, name: str | None) -> Member:
        if name:
            return self.choice.find(name)
        members = self.choice.members
        able = [member for member in members if GROUPS[path] in member.facts.controls]
        return only(able, path, "with ?model=NAME") if able else any_of(members)

    async def _for_batch(self, request: Request, body: Json, path: str) -> Member:
        endpoint, param = lines.full_path(batches.text(body, "endpoint")), _BATCHES[path]
        if endpoint not in _TASKS:
            return any_of(self.choice.members)  # It refuses, with the list of endpoints.
        name = body.get("model") if param == "input_files" else None
        if name is None:
            async with contextlib.aclosing(self._first_lines(request, body, param)) as first:
                async for line in first:
                    fields = line.get("body") if isinstance(line, dict) else None
                    given = fields.get("model") if isinstance(fields, dict) else None
                    if self.choice.named(given):
                        name = given
                        break
                    name = name or given
        return self.choice.for_task(name, _TASKS[endpoint], endpoint)

    async def _first_lines(
        self, request: Request, body: Json, param: str
    ) -> AsyncGenerator[Any, None]:
        if isinstance(inline := body.get("requests"), list):
            for fields in inline[:BATCH_LINES]:
                yield fields
        ids = body.get(param)
        if not isinstance(id := ids[0] if isinstance(ids, list) and ids else ids, str):
            return
        file = await self.store.read(lambda tx: files.find(tx, id, owner_of(request), param))
        splitter = lines.Splitter(self.limits)
        async with contextlib.aclosing(files.content(self.store, file)) as pieces:
            async for piece in pieces:
                left = BATCH_LINES - splitter.count
                for line in itertools.islice(await asyncio.to_thread(splitter.feed, piece), left):
                    yield (await lines.parse(line, self.limits))[1]
                if splitter.count >= BATCH_LINES:
                    return
        for line in splitter.end_of_file():
            yield (await lines.parse(line, self.limits))[1]
