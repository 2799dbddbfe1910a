"""`POST /v1/ocr`: Mistral's JSON request, or a multipart upload."""

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from galley.recipes.errors import shown
from galley.server.core.errors import ApiError, invalid
from galley.server.core.request import ApiRequest
from galley.server.gateway import Gateway
from galley.server.guards.body import parse_json
from galley.server.guards.fetch import too_large
from galley.server.http.forms import is_form, read_form
from galley.server.http.routes import ocr_pages
from galley.server.http.state import owner_of, state_of
from galley.server.ocr import annotations, intake
from galley.server.ocr.schema import OcrRequest, OcrResponse, Options

router = APIRouter(tags=["OCR"])
router.include_router(ocr_pages.router)

_MODE_HEADER = "X-Galley-Image-Mode"
_UPLOAD = "Upload the document as the field `file`: curl -F file=@scan.pdf."


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """A schema without references, which would point into the wrong document."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "$defs"}


def _documented() -> dict[str, Any]:
    request, form = OcrRequest.model_json_schema(), Options.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    content = {
        "application/json": {"schema": _inlined(request, request["$defs"])},
        "multipart/form-data": {"schema": form | {"required": ["file"]}},
    }
    return {
        "requestBody": {"required": True, "content": content},
        "parameters": [{"name": _MODE_HEADER, "in": "header", "schema": {"type": "string"}}],
    }


@router.post(
    intake.PATH,
    summary="Read a PDF or an image into Markdown",
    response_model=OcrResponse,
    openapi_extra=_documented(),
)
async def ocr(request: Request) -> Response:
    gateway, service = state_of(request).loaded(), state_of(request).ocr
    if service is None:
        raise intake.no_ocr(gateway)
    receive = _from_form if is_form(request) else _from_json
    # On disk, so that every worker can open it and none has to hold it.
    with tempfile.NamedTemporaryFile(prefix="galley-ocr-") as file:
        fields = ApiRequest(request.state.request_id, {}, owner=owner_of(request))
        options = await receive(request, fields, gateway, file)
        file.flush()
        response = await service.read(Path(file.name), options, request.state.request_id)
    content = response.model_dump_json(exclude_unset=True)
    return Response(content, headers=fields.reply_headers, media_type="application/json")


async def _from_json(
    request: Request, fields: ApiRequest, gateway: Gateway, file: IO[bytes]
) -> Options:
    try:
        fields.body = await parse_json(await request.body(), gateway.limits)
    except ApiError as error:
        if error.code == "invalid_json":
            raise invalid(f"{error.message} {_UPLOAD}", code=error.code) from None
        raise
    return await intake.from_json(fields, gateway, file, request.headers.get(_MODE_HEADER))


async def _from_form(
    request: Request, fields: ApiRequest, gateway: Gateway, file: IO[bytes]
) -> Options:
    async with read_form(request, _UPLOAD) as (form, upload):
        given = {name: form[name] for name in form if name != "file"}
        for name in given:
            if name != "pages" and len(form.getlist(name)) > 1:
                raise invalid(f"The field {shown(name)} is given twice.", param=name)
        if "pages" in given:  # Clients write a list as a repeated field, or as JSON.
            given["pages"] = ",".join(str(part).strip("[]") for part in form.getlist("pages"))
        fields.body = {name: value for name, value in given.items() if value}
        for name in fields.body.keys() & {annotations.DOCUMENT, annotations.FIGURES}:
            fields.body[name] = await _form_json(name, str(fields.body[name]), gateway)
        options = Options.read(fields, strict=False)
        gateway.ignored.report(fields)
        intake.settle(options, gateway, request.headers.get(_MODE_HEADER))
        if (upload.size or 0) > (limit := gateway.limits.document_bytes):
            raise too_large(limit, "file")
        await asyncio.to_thread(shutil.copyfileobj, upload.file, file)
        return options


async def _form_json(name: str, text: str, gateway: Gateway) -> Any:
    try:
        return await parse_json(text.encode(errors="replace"), gateway.limits)
    except ApiError as error:
        raise invalid(f"{name} must hold a JSON object. {error.message}", param=name) from None
