"""What the operator reads while the server starts."""

import json
import logging
import shlex
import time
from typing import Any

from galley.server.core import cues
from galley.server.core.settings import Settings
from galley.server.core.tasks import kind_of
from galley.server.core.types import Json
from galley.server.gateway import Gateway
from galley.server.guards.settings import GuardSettings
from galley.server.runtime import screen

logger = logging.getLogger("galley")

_EXAMPLES: dict[str, tuple[str, Json]] = {
    "generate": ("/v1/completions", {"prompt": "Once upon a time"}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "score": ("/v1/rerank", {"query": "A pet?", "documents": ["A car.", "A cat."]}),
    "classify": ("/classify", {"input": "Hello!"}),
    "pool": ("/pooling", {"input": "Hello!"}),
}


class StartupLog:
    def __init__(self, settings: Settings, guards: GuardSettings, address: Any) -> None:
        self._settings = settings
        self._keyed = bool(guards.api_keys or guards.api_key_file)
        self._address = address

    def ready(self, gateway: Gateway) -> None:
        cues.send("end")
        settings, tasks = self._settings, gateway.backend.facts.tasks
        url = server_url(settings, self._address)
        lines = [
            f"Ready in {time.monotonic() - screen.BEGAN:.0f} s",
            f"URL:     {url}/v1" + (f" on {settings.uds}" if settings.uds else ""),
            f"Model:   {gateway.model_names[0]}"
            + ("" if "generate" in tasks else f", {kind_of(tasks)}"),
            f"Context: {_context(gateway)}",
            f"Recipe:  {gateway.recipe.name} (every value: {url}/v1/recipe)",
            f"Store:   {gateway.store.describe()}",
            f"Try it:  {_curl(url, gateway, settings, self._keyed)}",
        ]
        logger.info("\n".join(lines[:1] if settings.behind_front else lines))


def _context(gateway: Gateway) -> str:
    text = f"{gateway.backend.facts.max_model_len:,} tokens"
    decision = gateway.backend.launch.decisions.get("engine.max_model_len")
    return f"{text} ({decision[1]})" if decision else text


def server_url(settings: Settings, address: Any) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.uds:
        return f"{scheme}://localhost"
    host, port = address[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def curl(settings: Settings, keyed: bool) -> list[str]:
    words = ["curl"]
    if settings.uds:
        words += ["--unix-socket", shlex.quote(settings.uds)]
    if keyed:
        words += ["-H", '"Authorization: Bearer $GALLEY_API_KEY"']
    return words


def _curl(url: str, gateway: Gateway, settings: Settings, keyed: bool) -> str:
    words = curl(settings, keyed)
    if gateway.recipe.ocr is not None:
        return " ".join([*words, f"{url}/v1/ocr", "-F", "file=@scan.pdf"])
    task = next(task for task in _EXAMPLES if task in gateway.backend.facts.tasks)
    route, body = _EXAMPLES[task]
    if task == "generate" and gateway.backend.can_chat:
        route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    return " ".join([*words, f"{url}{route}", "-d", shlex.quote(json.dumps(body))])
