"""A document's pages as `/v1/ocr` sees them, for clients that cannot convert or draw it."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import FormData

from galley.server.core.admission import reserve
from galley.server.core.errors import invalid
from galley.server.documents import drawing, kinds, preview
from galley.server.guards.fetch import too_large
from galley.server.http.forms import read_form
from galley.server.http.state import state_of

router = APIRouter()

_UPLOAD = "Upload the document as the field `file`: curl -F file=@report.docx."


def _documented(media_type: str, **fields: Any) -> dict[str, Any]:
    properties = {"file": {"type": "string", "format": "binary"}, **fields}
    form = {"schema": {"type": "object", "properties": properties, "required": ["file"]}}
    return {
        "response_class": Response,
        "responses": {200: {"content": {media_type: {}}}},
        "openapi_extra": {
            "requestBody": {"required": True, "content": {"multipart/form-data": form}}
        },
    }


@router.post(
    "/v1/ocr/convert", summary="Convert DOCX, PPTX or XLSX to PDF", **_documented("application/pdf")
)
async def convert(request: Request) -> Response:
    async with _received(request) as (_, path):
        if not kinds.is_pdf(path):
            raise invalid("The file is an image, which needs no converting.", param="file")
        reserve(size=path.stat().st_size)
        return Response(await asyncio.to_thread(path.read_bytes), media_type="application/pdf")


@router.post(
    "/v1/ocr/preview",
    summary="Draw one page as a JPEG",
    description="The header `x-galley-pages` has the number of pages.",
    **_documented("image/jpeg", page={"type": "integer", "description": "From 0, the default."}),
)
async def draw_page(request: Request) -> Response:
    gateway = state_of(request).loaded()
    pixels = gateway.limits.page_pixels
    async with _received(request) as (form, path):
        frames = await gateway.workers.run(drawing.list_pages, path, pixels)
        page = str(form.get("page") or 0)
        if not (page.isdecimal() and len(page) < 10 and int(page) < len(frames)):
            raise invalid(f"page must be a number from 0 to {len(frames) - 1}.", param="page")
        picture = await gateway.workers.run(preview.draw, path, frames[int(page)], pixels)
    return Response(picture, headers={"x-galley-pages": str(len(frames))}, media_type="image/jpeg")


@contextlib.asynccontextmanager
async def _received(request: Request) -> AsyncIterator[tuple[FormData, Path]]:
    gateway = state_of(request).loaded()
    async with read_form(request, _UPLOAD) as (form, upload):
        if (upload.size or 0) > (limit := gateway.limits.document_bytes):
            raise too_large(limit, "file")
        with tempfile.NamedTemporaryFile(prefix="galley-ocr-") as file:
            await asyncio.to_thread(shutil.copyfileobj, upload.file, file)
            file.flush()
            async with gateway.office.drawable(Path(file.name)) as path:
                yield form, path
