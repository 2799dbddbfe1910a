"""`/v1/files`. A file has OpenAI's fields and Mistral's, or Anthropic's for its clients."""

import datetime
import mimetypes
import re
import time
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from galley.server.core.errors import invalid
from galley.server.core.request import ApiRequest
from galley.server.core.types import Json
from galley.server.documents import stored
from galley.server.guards.screening import screen, shape
from galley.server.http.forms import read_form
from galley.server.http.replies import json_reply
from galley.server.http.routes.lists import MAX_PAGE, listed, read_query, whole_number
from galley.server.http.state import owner_of, state_of
from galley.server.store import files, listing
from galley.server.store.objects import not_found

router = APIRouter(prefix="/v1/files", tags=["Files"])

_ADVICE = "Send the field `file`: curl -F purpose=batch -F file=@requests.jsonl."
# The seconds in one unit of each API's field for a file's lifetime.
_LIFETIMES = {"expires_after[seconds]": 1, "expires_in_seconds": 1, "expiry": 3600}
_FIELDS = shape(" ".join(("purpose", "expires_after[anchor]", *_LIFETIMES)), labels="visibility")
_SAMPLE_TYPES = {"batch": "batch_request", "ocr": "ocr_input"}
_FILTERS = {"purpose": "purpose", "sample_type": "sample_type", "mimetypes": "media_type"}
_FILTERS |= {"ids": "id", "ids[]": "id"}
_CONTROLS = re.compile(r"[\x00-\x1f\x7f]")
_FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"type": "string"}}
    | {name: {"type": "integer"} for name in _LIFETIMES},
}


@router.post(
    "", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}}
)
async def upload_file(request: Request) -> Response:
    state = state_of(request)
    store, limits = state.store, state.limits
    await store.read(lambda _: None)  # Without a store, the upload need not be waited for.
    async with read_form(request, _ADVICE) as (form, upload):
        if (upload.size or 0) > limits.file_bytes:
            raise limits.exceeded("file_bytes", "The file has too many bytes", status=413)
        given = {name: value for name, value in form.items() if name != "file" and value}
        fields = ApiRequest(request.state.request_id, given)
        screen(given, _FIELDS, fields, frozenset())
        state.ignored.report(fields)
        seconds = store.lifetime
        for name in _LIFETIMES.keys() & given:
            seconds = min(seconds, _LIFETIMES[name] * whole_number(name, given[name], 1, 10**9))
        label = _label(upload.filename, str(given.get("purpose", "user_data")), upload.content_type)
        file = await files.save(store, owner_of(request), label, upload.file, seconds)
    return json_reply(_describe(request, file), fields.reply_headers)


@router.get("")
async def list_files(request: Request) -> Response:
    params, owner = request.query_params, owner_of(request)
    query = replace(read_query(params, MAX_PAGE, _FILTERS), search=params.get("search"))
    if len(sources := {"upload", "mistral"}.intersection(params.getlist("source"))) == 1:
        kinds = [*_SAMPLE_TYPES.values(), "instruct"]
        kinds = kinds if "upload" in sources else ["batch_result", "batch_error"]
        kinds = [kind for kind in kinds if kind in query.among.get("sample_type", kinds)]
        query = replace(query, among={**query.among, "sample_type": kinds})
    store = state_of(request).store
    page = await store.read(lambda tx: listing.page(tx, files.SELECT, files.KIND, owner, query))
    return json_reply(listed(page, lambda file: _describe(request, file)))


@router.get("/{file_id}")
async def retrieve_file(request: Request, file_id: str) -> Response:
    return json_reply(_describe(request, await _find(request, file_id)))


@router.delete("/{file_id}")
async def delete_file(request: Request, file_id: str) -> Response:
    owner = owner_of(request)
    await state_of(request).store.write(lambda tx: tx.delete(files.find(tx, file_id, owner).id))
    return json_reply({"id": file_id, "object": "file", "deleted": True, "type": "file_deleted"})


@router.get("/{file_id}/content")
async def download_file(request: Request, file_id: str) -> Response:
    return _download(request, await _find(request, file_id))


@router.get("/{file_id}/url", summary="A URL that opens the file without a key, for `expiry` hours")
async def sign_url(request: Request, file_id: str) -> Response:
    hours = whole_number("expiry", request.query_params.get("expiry", 24), 1, 168)
    path = stored.signed_path(await _find(request, file_id), int(time.time()) + 3600 * hours)
    return json_reply({"url": str(request.base_url).rstrip("/") + path})


@router.get("/{file_id}/signed", include_in_schema=False)
async def download_signed(request: Request, file_id: str) -> Response:
    if (file := await stored.find_signed(state_of(request).store, str(request.url))) is None:
        raise not_found(files.KIND, file_id)
    return _download(request, file)


async def _find(request: Request, id: str) -> Any:
    return await state_of(request).store.read(lambda tx: files.find(tx, id, owner_of(request)))


def _download(request: Request, file: Any) -> Response:
    # Never its own media type: a browser would run an uploaded page as one of ours.
    headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    headers["content-disposition"] = f"attachment; filename*=UTF-8''{quote(file.name, safe='')}"
    content = files.content(state_of(request).store, file)
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


def _label(name: str | None, purpose: str, media_type: str | None) -> files.Label:
    if not re.fullmatch(r"[\w-]{1,64}", purpose):
        raise invalid("purpose must be one word, such as batch, ocr or user_data.", param="purpose")
    name = _CONTROLS.sub(" ", name or "upload")[-255:]
    if not media_type or media_type == "application/octet-stream":
        media_type = mimetypes.guess_type(f"/{name}")[0] or "application/octet-stream"
    media_type = _CONTROLS.sub("", media_type.partition(";")[0])[:255]
    return files.Label(name, purpose, media_type, _SAMPLE_TYPES.get(purpose, "instruct"))


def _describe(request: Request, file: Any) -> Json:
    common = {"id": file.id, "filename": file.name}
    times = {"created_at": int(file.created_at), "expires_at": int(file.expires_at)}
    if "anthropic-version" in request.headers:
        dates = {key: datetime.datetime.fromtimestamp(t, datetime.UTC) for key, t in times.items()}
        theirs = {"type": "file", "mime_type": file.media_type, "size_bytes": file.bytes}
        return common | theirs | dates | {"downloadable": True}
    source = "mistral" if file.sample_type in ("batch_result", "batch_error") else "upload"
    openai = {"object": "file", "bytes": file.bytes, "purpose": file.purpose, "status": "processed"}
    mistral = {"sample_type": file.sample_type, "source": source, "mimetype": file.media_type}
    return common | openai | times | mistral | {"deleted": False}
