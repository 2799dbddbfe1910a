"""The primary frontend plans the launch, and starts the engine and any other frontends."""

import argparse
import asyncio
import gc
import logging
from typing import TYPE_CHECKING

from galley.server.core import attempt, cues
from galley.server.core.settings import Settings
from galley.server.engine.base import failures
from galley.server.engine.base.launch import CoreLink, Launch
from galley.server.gateway import Gateway
from galley.server.guards.settings import GuardSettings
from galley.server.http.port import Port
from galley.server.ocr.warm_up import warm_up
from galley.server.runtime import forks
from galley.server.runtime.download import Download
from galley.server.runtime.secondary import Secondaries
from galley.server.runtime.startup_log import StartupLog

if TYPE_CHECKING:
    from galley.server.engine.startup.cores import SharedCores
    from galley.server.engine.startup.start import RunningEngine

logger = logging.getLogger(__name__)

STOP_SECONDS = 10.0
# With one of these flags of vLLM's, the operator wants to read its log.
_LOG_FLAGS = {"log_level", "log_config_file", "logging_config"}


class Primary:
    is_primary = True

    def __init__(
        self,
        words: list[str],
        parser: argparse.ArgumentParser,
        settings: Settings,
        guards: GuardSettings,
        port: Port,
        download: Download,
    ) -> None:
        self._words = words
        self._parser = parser
        self._settings = settings
        self._port = port
        self._download = download
        self._log = StartupLog(settings, guards, port.address)
        self._secondaries = Secondaries(settings, guards, port.channels[1:])
        self._cores: SharedCores | None = None
        self._serving = False

    def import_engine(self) -> None:
        """Import vLLM for every process. Call this before the event loop or any thread starts."""
        gc.disable()
        with forks.variables_read() as read:
            from galley.server.engine.startup import forking
        gc.freeze()  # A collection would copy every page that the processes share.
        gc.enable()
        if obstacle := forking.obstacle():
            logger.info("Each process imports vLLM anew, since %s", obstacle)
            return
        forking.inspect_models_in_a_copy()
        forks.ForkServer(read, forking.settled, forking.adapt, close=self._port.channels)

    def load(self) -> "RunningEngine":
        from galley.server.engine.startup import plan, start

        cues.send("phase", "Reading the checkpoint and choosing its recipe")
        launch = plan.make_launch(self._words, self._parser, self._settings)
        if launch.given & _LOG_FLAGS:
            cues.send("reveal")
        self._download.finish(launch.args)
        cues.send("phase", "Starting the engine")
        count = self._settings.api_server_count or 1
        link = self._start_shared_cores(launch, count) if count > 1 else CoreLink()
        engine = start.RunningEngine(launch, link)
        cues.send("phase", "Warming up")
        return engine

    async def on_loaded(self, gateway: Gateway) -> None:
        await warm_up(gateway, engine=gateway.backend.on_gpu)
        await self._secondaries.open(gateway.backend.launch.decisions)
        self._serving = True
        failures.end()
        attempt.set_optional(())
        self._log.ready(gateway)

    async def until_failure(self) -> str:
        while True:
            await asyncio.sleep(0.25)
            if self._cores is not None and self._cores.died.is_set():
                return "The engine has died."
            # Before that, a frontend that fails sends its cause.
            if self._serving and self._secondaries.any_failed():
                return "Another frontend process has failed."

    def begin_drain(self) -> None:
        self._secondaries.drain()

    def stop(self, engine: "RunningEngine | None", *, failed: bool) -> None:
        self._secondaries.stop(failed=failed)
        if not failed:
            cues.send("stop")
        # A frozen engine would not answer a request to stop.
        timeout = 0.0 if failed else STOP_SECONDS
        if engine is not None:
            engine.stop(timeout)
        if self._cores is not None:
            self._cores.stop(timeout)

    def _start_shared_cores(self, launch: Launch, frontends: int) -> CoreLink:
        from galley.server.engine.startup.cores import SharedCores

        self._cores = SharedCores(launch, frontends)
        with self._cores.starting(self._secondaries.processes) as (own, *others):
            self._secondaries.start(launch, others)
        return own
