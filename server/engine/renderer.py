"""vLLM's prompt renderer, with the recipe's templates and OCR prompt."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from vllm.renderers.hf import HfRenderer
from vllm.renderers.online_renderer import OnlineRenderer

from galley.server.call import CALL, Json
from galley.server.engine.launch import Launch
from galley.server.errors import invalid
from galley.server.ocr.prompt import arrange

NO_TEMPLATE = (
    "This model has no chat template, so only /v1/completions can serve it. To chat, start the "
    "server with --chat-template FILE, or set `template` in a --recipe file."
)


class Renderer(OnlineRenderer):
    """Chat, Responses, Messages and /tokenize all pass through `preprocess_chat`."""

    def attach(self, launch: Launch) -> None:
        recipe = launch.recipe
        self._ocr = recipe.ocr
        self._tool_template = recipe.tool_template
        self._uses_jinja = isinstance(self.renderer, HfRenderer)
        self.can_chat: bool = recipe.has_template or self.use_harmony or not self._uses_jinja
        if self._uses_jinja and not self.trust_request_chat_template:
            _inline_if_small(self.renderer, "render_chat_async", self.renderer.render_chat)
        _inline_if_small(self.renderer, "_tokenize_prompt_async", self.renderer._tokenize_prompt)

    async def preprocess_chat(
        self, request: Any, messages: list[Any], default_template: str | None, **options: Any
    ) -> Any:
        if self._ocr is not None:
            messages = arrange([_plain(message) for message in messages], self._ocr)
        if not self._uses_jinja:
            # vLLM does this itself for Jinja templates that do not know the role.
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self._tool_template and (options.get("tool_dicts") or any(map(_uses_tools, messages))):
            default_template = self._tool_template
        try:
            return await super().preprocess_chat(request, messages, default_template, **options)
        except Exception as error:
            if type(error).__name__ == "ChatTemplateResolutionError":
                raise invalid(NO_TEMPLATE, param="messages", code="no_chat_template") from None
            raise


def _uses_tools(message: Json) -> bool:
    return message.get("role") == "tool" or bool(message.get("tool_calls"))


def _plain(message: Json) -> Json:
    """pydantic leaves a message's parts as a lazy iterator."""
    content = message.get("content")
    if isinstance(content, Iterable) and not isinstance(content, str):
        return message | {"content": list(content)}
    return message


def _inline_if_small(renderer: Any, name: str, function: Callable[..., Any]) -> None:
    """`name` is a coroutine that does the work of `function` in tasks and threads."""
    in_thread: Callable[..., Awaitable[Any]] = getattr(renderer, name)

    async def run(*args: Any, **keywords: Any) -> Any:
        call = CALL.get(None)
        if call is not None and call.small:
            return function(*args, **keywords)
        return await in_thread(*args, **keywords)

    setattr(renderer, name, run)
