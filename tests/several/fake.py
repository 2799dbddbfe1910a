"""The real front over model servers that have the real port, guards and store, but no engine.

    python -m tests.several.fake front fake/chat fake/embed FLAGS

A model's name ends with its kind. A file `broken` in the working folder fails every start, and a
request whose prompt is `wait` ends once there is a file `go`.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import orjson
import uvloop
from starlette.requests import Request

from galley.server.batches.answers import Answers
from galley.server.batches.runner import Runner
from galley.server.cli import serve
from galley.server.core import logs, shares
from galley.server.core.admission import Admission
from galley.server.core.limits import EngineFacts
from galley.server.guards.ignored import IgnoredFields
from galley.server.http import app
from galley.server.http.port import Port
from galley.server.http.replies import json_reply
from galley.server.http.server import HttpServer
from galley.server.http.state import ServerState
from galley.server.store.database import locate
from galley.server.store.store import Store

TASKS = {"chat": {"generate"}, "ocr": {"generate"}, "embed": {"embed", "score"}}


class Gateway:
    def __init__(self, name, settings, guards):
        self.model_names, self.limits = [name], guards.limits
        self.store, self.ignored = Store(locate(settings.store)), IgnoredFields(refuse=False)
        self.kind = name.rpartition("/")[2]
        self.recipe = SimpleNamespace(ocr=self.kind == "ocr" or None)
        self.backend = SimpleNamespace(
            facts=EngineFacts(100, 1000, 20, tasks=frozenset(TASKS[self.kind])),
            launch=SimpleNamespace(settings=settings),
            models=self._cards,
            can_chat=self.kind != "embed",
            max_sequences=4,
            version="0",
        )

    def describe(self):
        return {"model": self.model_names[0], "recipe": self.kind, "values": []}

    async def handle(self, api, request):
        prompt = request.body.get("prompt")
        if request.stream is not None:
            return self._stream(prompt, request.stream)
        await _work(prompt)
        headers = dict(request.http.headers) if request.http else {}
        seen = {"id": request.id, "owner": request.owner, "headers": headers, "prompt": prompt}
        return {"model": self.model_names[0], "pid": os.getpid(), **seen}

    async def _stream(self, prompt, stream):
        stream.engine_answered = True
        yield b"data: %b\n\n" % orjson.dumps({"pid": os.getpid()})
        if prompt == "half":
            yield b'data: {"cut'
        while prompt == "flood":
            await asyncio.sleep(0)
            yield b"data: %b\n\n" % (b"1" * 65536)
        await _work(prompt)
        yield b"data: [DONE]\n\n"

    async def _cards(self):
        return [{"id": self.model_names[0], "object": "model", "created": 0, "max_model_len": 1000}]


async def _work(prompt):
    while prompt in ("wait", "half") and not os.access("go", os.F_OK):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


class Routes(app.Routes):
    async def __call__(self, scope, receive, send):
        if scope["path"] != "/v1/ocr":
            return await super().__call__(scope, receive, send)
        reply = {"model": sys.argv[1], "body": (await Request(scope, receive).body()).decode()}
        await json_reply(reply)(scope, receive, send)


async def run_model(name, settings, guards):
    gateway, admission = Gateway(name, settings, guards), Admission(guards.limits)
    state = ServerState(store=gateway.store, gateway=gateway, ocr=gateway.recipe.ocr)
    state.batches = Runner(gateway, Answers(gateway, None))
    state.controls = SimpleNamespace(
        enabled={"sleep"} if gateway.kind != "embed" else {"sleep", "profile"},
        is_sleeping=lambda: asyncio.sleep(0, name),
        stop_profile=lambda: asyncio.sleep(0),
    )
    app.Routes = Routes
    routes = app.create_app(state, admission, settings, guards)
    server = HttpServer(routes, state, Port(settings).channels[0], settings, guards.limits)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 0)
    admission.open()
    server.set_status("ready")
    state.batches.start()
    await server.serve_connections()


def main(first, *words):
    if first == "front":
        from galley.server.several import front, member

        front.COMMAND, member.FIRST_DELAY = (sys.executable, "-m", "tests.several.fake"), 0.05
        sys.exit(serve.main(list(words)))
    settings, guards, _ = serve.read_flags(serve.make_parser(), [first, *words])
    logs.configure(settings.log_format)
    if os.path.exists("broken") or first.endswith("missing"):
        sys.exit("galley: cannot start. It is broken.")
    shares.publish(shares.need_file(Path(settings.uds)), shares.Need(1 << 20, True, 1 << 34))
    uvloop.run(run_model(first, settings, guards))


if __name__ == "__main__":
    main(*sys.argv[1:])
