"""One API request on its way from a route to the engine."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from galley.server.core.stream import ReplyStream
from galley.server.core.types import Json, Pixels

if TYPE_CHECKING:
    from starlette.requests import Request

# A label says nothing to the model. A hint asks for something that this server does not do.
Ignored = Literal["label", "hint", "unknown"]
MAX_IGNORED = 64
# Writes a reply as JSON, with its logprobs in place of their placeholders.
Encode = Callable[[Json], Awaitable[bytes]]


@dataclass(slots=True)
class ApiRequest:
    id: str
    body: Json
    # vLLM reads its headers. None for a request that Galley makes itself.
    http: "Request | None" = None
    stream: ReplyStream | None = None
    reply_headers: dict[str, str] = field(default_factory=dict)
    # Whose stored objects it may read.
    owner: str = ""
    # The field that errors about the prompt name.
    prompt_field: str = "messages"
    # Values from the recipe that the body's own format has no field for.
    recipe_values: Json = field(default_factory=dict)
    # The recipe's settings for the repetition detector.
    repetition: Json | None = None
    # A page that Galley drew, in place of the messages. As a file it would cost twice the drawing.
    picture: "Pixels | None" = field(default=None, repr=False)
    # Text that the reply is expected to resemble. It is drafted from, and the model never sees it.
    reference: str | None = field(default=None, repr=False)
    # Whether that is the client's `prediction`, whose tokens the usage counts.
    predicted: bool = False
    # The fields that were taken out of the body, by their dotted paths.
    ignored: dict[str, Ignored] = field(default_factory=dict)
    # Values for a Responses object that replace vLLM's, such as the tools as they were sent.
    reply_values: Json = field(default_factory=dict)
    # Gets the finished Responses object before the client does, and may change it.
    on_response: Callable[[Json, Encode], Awaitable[None]] | None = None
    # Chat requests whose calls go back as `function_call`, or as calls of these custom tools.
    legacy_functions: bool = False
    custom_tools: frozenset[str] = frozenset()
    # Whether the model may call a custom tool that has a grammar.
    has_tool_grammar: bool = False
    # The conversations of a batched chat request.
    parts: "list[ApiRequest]" = field(default_factory=list)

    def ignore(self, path: str, kind: Ignored = "hint") -> None:
        if len(self.ignored) < MAX_IGNORED:
            self.ignored.setdefault(path, kind)
