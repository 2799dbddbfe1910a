"""The OpenAPI document. Routes read raw JSON, so their bodies are described from vLLM's models."""

import asyncio
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from galley.server.apis import APIS
from galley.server.apis.base import Api
from galley.server.core.limits import EngineFacts
from galley.server.core.types import Json
from galley.server.guards.fields import TRANSFERS
from galley.server.guards.rules import Refused, hint, label
from galley.server.http.acceptor import PROBES
from galley.server.http.replies import json_reply
from galley.server.http.routes.controls import GROUPS
from galley.server.http.state import state_of

router = APIRouter(include_in_schema=False)

_TEXT_OR_NULL = {"type": ["string", "null"]}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": _TEXT_OR_NULL,
                "code": _TEXT_OR_NULL,
            },
        }
    },
}


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    state = request.app.state
    if state.document is None:
        backend, controls = state_of(request).loaded().backend, state_of(request).controls
        off = [
            path for path, name in GROUPS.items() if not controls or name not in controls.enabled
        ]
        models = {path: api.endpoint(backend).models for path, api in APIS.items()}
        root = request.scope["root_path"]
        build = asyncio.to_thread(_document, request.app, models, backend.facts, off, root)
        state.document = asyncio.create_task(build)
    return json_reply(await asyncio.shield(state.document))


class _JsonOnly(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        """vLLM's models also take Python objects, such as images, which JSON cannot carry."""
        return {"not": {}}


def _document(
    app: FastAPI,
    models: dict[str, tuple[Any, ...]],
    engine: EngineFacts,
    off: list[str],
    root_path: str,
) -> Json:
    document = app.openapi()
    for path in off:
        del document["paths"][path]
    references, definitions = models_json_schema(
        [(model, "validation") for choices in models.values() for model in choices],
        ref_template="#/components/schemas/{model}",
        schema_generator=_JsonOnly,
    )
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"], ErrorReply=_ERROR)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    if root_path:
        document["servers"] = [{"url": root_path}]

    for path, choices in models.items():
        names = (references[model, "validation"]["$ref"].rpartition("/")[2] for model in choices)
        schemas = [_served(components["schemas"][name], APIS[path], engine) for name in names]
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        operation: Json = {
            "tags": [APIS[path].tag],
            "operationId": path.strip("/").replace("/", "_"),
            "requestBody": {"required": True, "content": _json(schema)},
            "responses": {"200": {"description": "The reply", "content": _json({})}},
        }
        document["paths"][path] = {"post": operation}
        if any("stream" in schema["properties"] for schema in schemas):
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
    for reference in references.values():
        components["schemas"].pop(reference["$ref"].rpartition("/")[2])
    refusal = _json({"$ref": "#/components/schemas/ErrorReply"})
    for path, operations in document["paths"].items():
        for operation in operations.values():
            responses = operation["responses"]
            responses.pop("422", None)  # FastAPI's, which no route here gives
            if path in PROBES:
                responses["503"] = {"description": "Not passing", "content": _json({})}
            else:
                responses["default"] = {"description": "An error", "content": refusal}
    return document


def _served(schema: Json, api: Api, engine: EngineFacts) -> Json:
    """vLLM's model of a body, with just the fields that have an effect here."""
    theirs = schema["properties"]
    unserved = {
        name for name, r in api.fields.items() if isinstance(r, Refused) or r in (hint, label)
    }
    unserved |= set(TRANSFERS) - engine.transfers
    names = [*(name for name in theirs if name in api.fields.keys() - unserved), *api.translated]
    return schema | {"properties": {name: theirs.get(name, {}) for name in names}}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
