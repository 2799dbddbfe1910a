"""Where every request is checked and given its recipe, whatever route it came by."""

import asyncio
import copy
import functools
from typing import TYPE_CHECKING, Any

import orjson

from galley.recipes import RequestError, apply
from galley.recipes.extras import BLOCKER_KEYS
from galley.server.apis import CHAT
from galley.server.apis.base import Api
from galley.server.core import admission
from galley.server.core.errors import IMAGE_CACHE_MISS, ApiError, invalid
from galley.server.core.peers import Peers
from galley.server.core.request import ApiRequest
from galley.server.core.types import Events, Json, Pixels
from galley.server.documents.attachments import Attachments
from galley.server.documents.file_parts import FilePart
from galley.server.documents.office import Office
from galley.server.documents.pool import WorkerPool
from galley.server.documents.scans import Scans
from galley.server.documents.stored import StoreFetcher
from galley.server.engine.features.blocker import PROCESSOR
from galley.server.engine.serving.prompts.truncation import prompt_budget
from galley.server.guards.body import check_shape
from galley.server.guards.ignored import IgnoredFields
from galley.server.guards.media import inline_media
from galley.server.guards.prompts import call_arguments
from galley.server.guards.settings import GuardSettings
from galley.server.responses.service import StoredResponses
from galley.server.store.store import Store

if TYPE_CHECKING:
    from galley.server.engine.serving.backend import Backend

# Below this many bytes of body, a hop to a thread costs more than the work that it would move.
SMALL_BODY = 4096
_LENGTH_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class Gateway:
    def __init__(self, backend: "Backend", settings: GuardSettings, store: Store) -> None:
        self.backend = backend
        self.store = store
        self.limits = settings.limits
        self.fetcher = StoreFetcher(settings, store)
        self.workers = WorkerPool()
        self.office = Office(self.workers)
        self.ignored = IgnoredFields(refuse=settings.unknown_fields == "refuse")
        self._responses = StoredResponses(store, self.limits)
        self.recipe = backend.launch.recipe
        self.model_names = backend.model_names
        own = backend.launch.settings
        self.peers = Peers(own.uds if own.behind_front else None)
        self._scans = Scans(self.peers)
        processors = backend.launch.args.logits_processors or ()
        self._other_processors = any(name != PROCESSOR for name in processors)

    async def handle(self, api: Api, request: ApiRequest) -> Json | Events:
        if api.has_state:
            return await self._responses.handle(api, request, functools.partial(self._run, api))
        return await self._run(api, request)

    async def _run(self, api: Api, request: ApiRequest) -> Json | Events:
        ticket, facts = admission.TICKET.get(), self.backend.facts
        small = ticket is not None and ticket.size < SMALL_BODY
        load = functools.partial(self._load, request.owner)
        context = facts.max_model_len if api.generates else None
        scans = functools.partial(self._scans.read, request, context)
        files = Attachments(
            api,
            self.limits,
            self.workers,
            self.office,
            load,
            facts.sees_images,
            not self.recipe.ocr,
            scans,
        )
        for part in api.split(request, self.limits):
            if not small or part is not request:
                # Parsing and checking a body at the limits each take tenths of a second.
                await asyncio.sleep(0)
            api.read(part, self.limits, facts)
            small = small and _is_plain_text(api, part)
            images = await self._read_prompt(api, part, files) + (part.picture is not None)
            if api.uses_recipe:
                asked = _length(part.body)
                self._apply_recipe(api, part, images)
                await self._truncate(part, asked)
        if ticket is not None:
            ticket.small = small
        self.ignored.report(request)
        return await api.endpoint(self.backend).run(request)

    async def read(
        self, body: Json, request_id: str, picture: Pixels, reference: str | None = None
    ) -> Json:
        """An OCR model's reply to a picture that Galley drew. `body` has no messages."""
        turn = {"messages": [{"role": "user", "content": ""}]}
        return await self.chat(body | turn, request_id, picture=picture, reference=reference)

    async def chat(self, body: Json, request_id: str, **fields: Any) -> Json:
        """One unstreamed chat completion, for a route of our own. `fields` are `ApiRequest`'s."""
        try:
            reply = await self.handle(CHAT, ApiRequest(request_id, copy.deepcopy(body), **fields))
        except ApiError as error:
            if error.code != IMAGE_CACHE_MISS:
                raise
            reply = await self.handle(CHAT, ApiRequest(request_id, body, **fields))
        if isinstance(reply, dict):
            return reply
        # A reply with many logprobs comes in pieces.
        whole: Json = orjson.loads(b"".join([piece async for piece in reply]))
        return whole

    def describe(self) -> Json:
        values = self.backend.launch.describe()
        return {"model": self.model_names[0], "recipe": self.recipe.name, "values": values}

    async def _read_prompt(self, api: Api, request: ApiRequest, files: Attachments) -> int:
        """Bounds it, and brings in its files and media. Returns the number of images."""
        field = request.prompt_field
        body = api.turns(request.body, field)
        if field != "prompt":
            await files.expand(body, field)
        api.check_prompt(request.body, self.limits, self.backend.facts)
        if field == "prompt":
            return 0
        await check_shape(call_arguments(body.get(field)), self.limits)
        return await inline_media(field, body, self.fetcher, self.limits)

    async def _load(self, owner: str, file: FilePart, param: str) -> tuple[bytes, str | None]:
        if file.url is None:
            return await self.fetcher.document(str(file.file_id), owner, param)
        size = self.limits.document_bytes
        return await self.fetcher.fetch(file.url, max_bytes=size, param=param), None

    def _apply_recipe(self, api: Api, request: ApiRequest, images: int) -> None:
        body, names = request.body, api.names
        theirs: Json = {}
        if self._other_processors and (given := body.get("vllm_xargs")):
            # These are for the operator's own logits processors to check.
            theirs = {key: given.pop(key) for key in list(given) if key not in BLOCKER_KEYS}
        try:
            applied = apply(
                self.recipe, api.as_chat(body, self.recipe), images=images, chat=api.is_chat
            )
        except RequestError as error:
            param = names.get(error.param, error.param)
            raise invalid(str(error).replace(error.param, param, 1), param=param) from None
        if applied.clamped:
            report = (f"{names.get(name, name)}={value}" for name, value in applied.clamped.items())
            request.reply_headers["x-galley-clamped"] = ", ".join(report)

        values = {names.get(name, name): value for name, value in applied.values.items()}
        if theirs:
            values["vllm_xargs"] = (values.get("vllm_xargs") or {}) | theirs
        request.repetition = values.pop("repetition_detection", None)
        body.pop("repetition_detection", None)
        # A length is a ceiling. vLLM fits it to the room left, but refuses one above the context.
        for name in _LENGTH_FIELDS:
            if (length := values.get(name, body.get(name))) is not None:
                values[name] = min(length, self.backend.facts.max_model_len)
        api.apply(request, values)

    async def _truncate(self, request: ApiRequest, asked: int | None) -> None:
        """`asked` is the answer's length in the request, before the recipe's default."""
        body = request.body
        if (keep := body.get("truncate_prompt_tokens")) or body.get("truncation") == "auto":
            length, context = _length(body), self.backend.facts.max_model_len
            budget = prompt_budget(context, None if asked is None else length, length)
            if keep:
                body["truncate_prompt_tokens"] = budget if keep < 0 else min(keep, budget)
            else:
                body["input"] = await self.backend.newest_turns(request, budget)


def _length(body: Json) -> int | None:
    return next((body[name] for name in _LENGTH_FIELDS if body.get(name) is not None), None)


def _is_plain_text(api: Api, request: ApiRequest) -> bool:
    """A few bytes can name a large image, loop in Jinja, or go into each of many prompts."""
    body = api.turns(request.body, request.prompt_field)
    prompt: Any = body.get(request.prompt_field)
    turns = (turn for turn in prompt if isinstance(turn, dict)) if isinstance(prompt, list) else ()
    return (
        body.keys().isdisjoint(("chat_template", "suffix"))
        and isinstance(body.get("system", ""), str)
        and all(
            isinstance(turn.get(key), str | None) for turn in turns for key in ("content", "output")
        )
    )
