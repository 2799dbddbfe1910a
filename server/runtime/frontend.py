"""The life of one frontend process: load, serve, drain or fail, stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from galley.server.batches.answers import Answers
from galley.server.batches.runner import Runner
from galley.server.core.admission import Admission
from galley.server.core.settings import Settings
from galley.server.gateway import Gateway
from galley.server.guards.settings import GuardSettings
from galley.server.http.app import create_app
from galley.server.http.server import HttpServer
from galley.server.http.state import ServerState
from galley.server.ocr.annotations import ChatModel
from galley.server.ocr.service import OcrService
from galley.server.store.database import locate
from galley.server.store.store import Store

if TYPE_CHECKING:
    from galley.server.engine.startup.start import RunningEngine

logger = logging.getLogger(__name__)
T = TypeVar("T")

# How long requests that have just been ended get to send their errors.
FLUSH_SECONDS = 3.0


class Role(Protocol):
    """The primary frontend starts the engine; a secondary connects to it."""

    is_primary: bool

    def load(self) -> "RunningEngine": ...  # blocks
    async def on_loaded(self, gateway: Gateway) -> None: ...
    async def until_failure(self) -> str: ...
    def begin_drain(self) -> None: ...
    def stop(self, engine: "RunningEngine | None", *, failed: bool) -> None: ...  # blocks


class Frontend:
    def __init__(self, settings: Settings, guards: GuardSettings, channel: socket.socket) -> None:
        """Connections come from the acceptor, through `channel`."""
        store = Store(locate(settings.store), settings.store_days, guards.limits.store_bytes)
        self.state = ServerState(store=store)
        self.admission = Admission(guards.limits)
        self.stopping = asyncio.Event()
        self._settings = settings
        self._guards = guards
        app = create_app(self.state, self.admission, settings, guards)
        self._http = HttpServer(app, self.state, channel, settings, guards.limits)
        self._serving: asyncio.Task[None] | None = None
        self._engine: RunningEngine | None = None

    async def run(self, role: Role) -> int:
        """The exit code. A failed start raises."""
        if threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.stopping.set)
        failed = True
        try:
            await _first(self._start(role), self.stopping.wait(), _watch_start(role))
            failed = self.state.status == "ready" and not await self._serve(role)
        finally:
            if self.state.batches is not None:
                await self.state.batches.stop(crashed=failed)
            if self._serving is not None:
                self._http.should_exit = True
                await self._serving
            if self.state.gateway is not None:
                self.state.gateway.workers.close()
            self.state.store.close()
            await in_thread(lambda: role.stop(self._engine, failed=failed))
        return int(failed)

    async def _start(self, role: Role) -> None:
        if role.is_primary:
            self._serving = asyncio.create_task(self._http.serve_connections())
        await self.state.store.open()
        self._engine = await in_thread(role.load)
        await self._engine.warm_up()
        gateway = Gateway(self._engine.backend, self._guards, self.state.store)
        if gateway.recipe.ocr is not None:
            self.state.ocr = OcrService(gateway, lambda: _chat_models(gateway))
        self.state.batches = Runner(gateway, Answers(gateway, self.state.ocr))
        self.state.controls = self._engine.controls
        self.state.limits, self.state.ignored = gateway.limits, gateway.ignored
        self.state.gateway = gateway
        await role.on_loaded(gateway)
        self._serving = self._serving or asyncio.create_task(self._http.serve_connections())
        self.admission.open()
        self._http.set_status("ready")
        self.state.batches.start()

    async def _serve(self, role: Role) -> bool:
        """Until the server has drained (True) or something has failed (False)."""
        engine = self._engine
        assert engine is not None
        failure = await _first(
            engine.watchdog.until_failure(),
            role.until_failure(),
            self._http.until_failure(),
            engine.log_stats(),
            self._drain(role),
        )
        if failure is not None:
            logger.error("%s Exiting, so that the server can be restarted.", failure)
            self._http.set_status("failed")
            self.admission.close(failure)
        if self.admission.in_flight:
            cause = failure or "The server shut down before this request had finished."
            engine.engine.end_all(cause)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.admission.idle.wait(), FLUSH_SECONDS)
        return failure is None

    async def _drain(self, role: Role) -> None:
        await self.stopping.wait()
        admission, deadline = self.admission, self._settings.shutdown_timeout
        self._http.set_status("draining")
        admission.close("The server is shutting down.")
        role.begin_drain()
        if self.state.batches is not None:
            self.state.batches.halt()
        logger.info("Draining %d request(s), for at most %g s", admission.in_flight, deadline)
        try:
            await asyncio.wait_for(admission.idle.wait(), deadline)
        except TimeoutError:
            if admission.in_flight:
                logger.warning("Ending %d request(s) at --shutdown-timeout", admission.in_flight)


def _chat_models(gateway: Gateway) -> list[ChatModel]:
    peers = gateway.peers.of_kind("chat")
    return [ChatModel(peer.name, peer.chat, peer.max_images) for peer in peers]


async def _watch_start(role: Role) -> None:
    """Only one frontend hears of the engine's death. The primary watches, and ends the others."""
    if not role.is_primary:
        await asyncio.Event().wait()
    raise RuntimeError(await role.until_failure())


async def in_thread(work: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but the loop does not wait for the thread when it closes."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # From now on it cannot be cancelled.

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def _first(*coroutines: Any) -> Any:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
