"""The other frontend processes of `--api-server-count`. They take requests only once warm."""

import asyncio
import logging
import multiprocessing
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import uvloop

from galley.server.core.errors import StartupError
from galley.server.core.settings import Settings
from galley.server.engine.base import failures
from galley.server.engine.base.launch import CoreLink, Launch
from galley.server.gateway import Gateway
from galley.server.guards.settings import GuardSettings
from galley.server.ocr.warm_up import warm_up
from galley.server.runtime import supervisor
from galley.server.runtime.environment import configure_logs
from galley.server.runtime.frontend import FLUSH_SECONDS, Frontend, in_thread

if TYPE_CHECKING:
    from galley.server.engine.startup.start import RunningEngine

logger = logging.getLogger(__name__)


class Secondaries:
    """The primary's handles on the others."""

    def __init__(
        self, settings: Settings, guards: GuardSettings, channels: list[socket.socket]
    ) -> None:
        self.processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._settings = settings
        self._guards = guards
        self._channels = channels
        self._draining = False

    def start(self, launch: Launch, links: list[CoreLink]) -> None:
        spawn = multiprocessing.get_context("spawn")
        for link, channel in zip(links, self._channels, strict=True):
            ours, theirs = spawn.Pipe()
            args = Secondary(launch, link, theirs), self._guards, channel
            process = spawn.Process(target=_serve, args=args, name=f"Frontend{link.index}")
            process.start()
            theirs.close()
            channel.close()
            self.processes.append(process)
            self._pipes.append(ours)

    async def open(self, decisions: dict[str, Any]) -> None:
        """Wait until all are warm, then let them serve."""
        try:
            for pipe in self._pipes:
                if (failure := await in_thread(pipe.recv)) is not None:
                    raise StartupError(failure)
        except EOFError:
            raise StartupError(
                "A frontend process died while starting, perhaps for lack of memory. "
                "Lower --api-server-count."
            ) from None
        for pipe in self._pipes:
            pipe.send(decisions)

    def any_failed(self) -> bool:
        allowed = (None, 0) if self._draining else (None,)
        return any(process.exitcode not in allowed for process in self.processes)

    def drain(self) -> None:
        self._draining = True
        for process in self.processes:
            process.terminate()

    def stop(self, *, failed: bool) -> None:
        timeout = FLUSH_SECONDS + 2
        if self._draining and not failed:
            timeout += self._settings.shutdown_timeout
        # A closed pipe tells them to end their requests now.
        for pipe in self._pipes if failed or not self._draining else ():
            pipe.close()
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()


@dataclass
class Secondary:
    """One of the others, in its own process."""

    launch: Launch
    link: CoreLink
    primary: Connection
    is_primary = False

    def load(self) -> "RunningEngine":
        from galley.server.engine.startup import plan, start

        plan.enter(self.launch)
        return start.RunningEngine(self.launch, self.link)

    async def on_loaded(self, gateway: Gateway) -> None:
        await warm_up(gateway, engine=False)
        self.primary.send(None)
        self.launch.decisions = await in_thread(self.primary.recv)

    async def until_failure(self) -> str:
        while not self.primary.poll():  # noqa: ASYNC110 (only its closing is left to read)
            await asyncio.sleep(0.25)
        return "The server's first process has failed."

    def begin_drain(self) -> None:
        """The primary tells everyone."""

    def stop(self, engine: "RunningEngine | None", *, failed: bool) -> None:
        """The primary owns the engine."""


def _serve(secondary: Secondary, guards: GuardSettings, channel: socket.socket) -> None:
    settings = secondary.launch.settings
    configure_logs(settings)
    code = 1
    try:
        code = uvloop.run(Frontend(settings, guards, channel).run(secondary))
    except Exception as error:
        try:
            secondary.primary.send(failures.explain(error))
        except OSError:
            logger.error("%s", failures.explain(error))
    supervisor.leave(code)
