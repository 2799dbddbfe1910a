"""OpenAI's chat completions, and vLLM's batch of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import orjson

from galley.server.apis import aliases, conversation, thinking
from galley.server.apis.base import Api
from galley.server.apis.tools import field_of
from galley.server.core.limits import EngineFacts, Limits
from galley.server.core.request import ApiRequest
from galley.server.core.types import Json
from galley.server.guards import fields, prompts, rules
from galley.server.guards.fields import Table, each
from galley.server.guards.rules import elsewhere, flag, hint, label, refused
from galley.server.guards.screening import shape

if TYPE_CHECKING:
    from galley.server.engine.serving.backend import Backend, Endpoint

FIELDS: Table = {
    **fields.SAMPLING,
    **fields.CONVERSATION,
    **fields.ASSISTANT,
    **each(flag, "logprobs return_prompt_text"),
    **each(label, "metadata prediction"),
    **each(hint, "store verbosity web_search_options"),
    **each(refused("the reply is text.", ["text"]), "modalities audio"),
    "documents": elsewhere,
    "reasoning_effort": rules.short,
    "max_completion_tokens": fields.LENGTH,
}
_URL = shape("url", labels="detail format")
_PART = shape(
    "type text refusal thinking closed name input_audio document_url document_name "
    "image_embeds audio_embeds video_embeds prompt_embeds image_pil "
    "file_id",
    labels="cache_control annotations signature detail",
    hints="uuid",  # One client's could stand for another's image.
    for_template=True,
    image_url=_URL,
    audio_url=_URL,
    video_url=_URL,
    file=shape("file_data file_id filename", labels="format detail"),
)
_TOOL = shape(
    "type defer_loading",
    labels="cache_control",
    function=shape("name description parameters strict defer_loading"),
)
SHAPES = fields.OPENAI_SHAPES | {
    "tools": _TOOL,
    "tool_choice": shape("type", function=shape("name")),
    "messages": shape(
        "role name tool_call_id reasoning reasoning_content task author",
        labels="cache_control annotations refusal parsed id",
        content=_PART,
        tools=_TOOL,
        tool_calls=shape(
            "id type index", function=shape("name arguments", labels="parsed_arguments")
        ),
    ),
}


class Chat(Api):
    path = "/v1/chat/completions"
    fields = FIELDS
    shapes = SHAPES
    translated = (*thinking.NAMES, "functions", "function_call", *aliases.CONSTRAINTS)

    def endpoint(self, backend: "Backend") -> "Endpoint":
        return backend.chat

    def translate(self, request: ApiRequest, engine: EngineFacts) -> None:
        body = request.body
        thinking.translate(request, engine)
        conversation.translate(request)
        if engine.takes_references and (text := _predicted_text(body)):
            del body["prediction"]
            request.reference, request.predicted = text, True
        if body.get("best_of") == body.get("n", 1):
            del body["best_of"]
        given: Any = body.get("response_format")
        if isinstance(schema := field_of(given, "schema"), dict) and "json_schema" not in given:
            del given["schema"]  # llama.cpp's form
            given |= {"type": "json_schema", "json_schema": {"schema": schema}}
        if isinstance(wrapper := field_of(given, "json_schema"), dict):
            wrapper.setdefault("name", "response")


def _predicted_text(body: Json) -> str | None:
    """A prediction that cannot be used stays in the body, and is reported as ignored."""
    given = body.get("prediction")
    if field_of(given, "type") != "content" or body.get("use_beam_search"):
        return None
    content = field_of(given, "content")
    texts = [field_of(part, "text") for part in content] if isinstance(content, list) else [content]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


class ChatBatch(Chat):
    path = "/v1/chat/completions/batch"
    fields = FIELDS | {
        "n": refused("a batch has one choice for each conversation.", 1),
        "stream": refused("a batch is not streamed.", False),
        **dict.fromkeys(fields.TRANSFERS, refused("send each conversation by itself.", {})),
    }
    shapes = SHAPES

    def endpoint(self, backend: "Backend") -> "Endpoint":
        return backend.chat_batch

    def split(self, request: ApiRequest, limits: Limits) -> list[ApiRequest]:
        conversations = request.body.pop("messages", None)
        if not isinstance(conversations, list) or set(map(type, conversations)) != {list}:
            raise rules.wrong("messages", "a list of one or more conversations")
        prompts.reserve_sequences(len(conversations), limits, "messages")
        shared = orjson.dumps(request.body)
        if len(conversations) * len(shared) > limits.schema_bytes + limits.tool_bytes:
            what = "The fields that each conversation repeats have too many bytes in all"
            raise limits.exceeded("tool_bytes", what)
        request.parts = [
            replace(request, body=orjson.loads(shared) | {"messages": messages})
            for messages in conversations
        ]
        return request.parts
