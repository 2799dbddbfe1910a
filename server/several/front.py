"""The life of the front: start every model, serve, drain, stop."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import psutil

from galley.server.core import peers, shares
from galley.server.core.admission import Admission
from galley.server.core.settings import BEHIND_FRONT, Settings
from galley.server.guards.ignored import IgnoredFields
from galley.server.guards.settings import GuardSettings
from galley.server.http.app import guarded
from galley.server.http.port import Port
from galley.server.http.server import HttpServer
from galley.server.http.state import ServerState
from galley.server.several import metrics
from galley.server.several.division import Divider
from galley.server.several.member import POLL_SECONDS, Member
from galley.server.several.plans import Plan
from galley.server.several.process import Process
from galley.server.several.routes import FrontRoutes
from galley.server.several.summary import summary
from galley.server.store.database import locate
from galley.server.store.store import Store

logger = logging.getLogger("galley")

COMMAND = (sys.executable, "-P", "-m", "galley.server.cli.main", "serve")
# How long requests that have just been ended get to send their errors.
FLUSH_SECONDS = 3.0
# How long the models get to stop, beyond what is left of --shutdown-timeout.
STOP_SECONDS = 20.0


class Front:
    def __init__(
        self,
        plans: list[Plan],
        settings: Settings,
        guards: GuardSettings,
        port: Port,
        folder: Path,
        environment: Mapping[str, str],
    ) -> None:
        """Only this user may enter `folder`. `environment` is what each model starts with."""
        self._settings = settings
        self._guards = guards
        self._address = port.address
        self._folder = folder
        self._environment = {**environment, BEHIND_FRONT: "1"}
        self._members = [Member(i, plan, folder, self._on_change) for i, plan in enumerate(plans)]
        limits, count = guards.limits, len(plans)
        store = Store(locate(settings.store), settings.store_days, limits.store_bytes)
        ignored = IgnoredFields(refuse=guards.unknown_fields == "refuse")
        self._state = ServerState(store=store, limits=limits, ignored=ignored)
        # Each model has a queue of its own, so a full one leaves room for the others.
        room = replace(limits, queue=count * limits.queue, queue_bytes=count * limits.queue_bytes)
        self._admission = Admission(room, metrics.IN_FLIGHT)
        self._routes = FrontRoutes(self._members, self._state, settings, limits)
        app = guarded(self._routes, self._routes.paths, self._admission, settings, guards)
        self._http = HttpServer(app, self._state, port.channels[0], settings, limits)
        self._began = time.monotonic()
        self._is_open = False

    async def run(self) -> int:
        """The exit code. A failed start raises."""
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        serving = asyncio.create_task(self._http.serve_connections())
        # systemd-tmpfiles leaves a locked folder alone, however old its files are.
        fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_SH)
        await self._state.store.open()
        logger.info("Loading %s", ", ".join(member.name for member in self._members))
        divider = Divider(len(self._members), _cores())
        members = [asyncio.create_task(m.run(self._spawn, divider)) for m in self._members]
        failure = asyncio.create_task(self._http.until_failure())
        tasks = [*members, failure, asyncio.create_task(stopping.wait())]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        if failure in done:
            logger.error("%s Exiting, so that the server can be restarted.", failure.result())
        await self._stop()
        self._http.should_exit = True
        await serving
        self._state.store.close()
        for task in done:
            task.result()
        return int(failure in done)

    def _spawn(self, words: list[str], name: str) -> Process:
        as_json = self._settings.log_format == "json"
        return Process([*COMMAND, *words], self._environment, name, as_json)

    def _on_change(self) -> None:
        statuses = {member.status for member in self._members}
        if "loading" in statuses:
            return
        if not self._is_open:
            self._is_open = True
            shares.publish(self._folder / peers.FILE, [*_peers(self._members)])
            self._admission.open()
            seconds, store = time.monotonic() - self._began, self._state.store.describe()
            text = summary(self._members, self._settings, self._guards, self._address, store)
            logger.info("Ready in %.0f s\n%s", seconds, text)
        # A replica that left its Service for one model's sake would take the others with it.
        self._http.set_status("ready" if "ready" in statuses else "loading")

    async def _stop(self) -> None:
        """The models stop last, since a running request may yet need another model."""
        admission, seconds = self._admission, self._settings.shutdown_timeout
        deadline = time.monotonic() + seconds + STOP_SECONDS
        self._http.set_status("draining")
        admission.close("The server is shutting down.")
        if self._is_open:
            logger.info("Draining %d request(s), for at most %g s", admission.in_flight, seconds)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(admission.idle.wait(), seconds)
        if admission.in_flight:
            logger.warning("Ending %d request(s) at --shutdown-timeout", admission.in_flight)
            self._routes.forwarder.end_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(admission.idle.wait(), FLUSH_SECONDS)
        processes = [member.process for member in self._members if member.process]
        for process in processes:
            process.terminate()
        for process in processes:
            while process.poll() is None and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(process.finish)


def _peers(members: list[Member]) -> Iterator[peers.Peer]:
    for member in members:
        facts = member.facts
        if facts.tasks[0] == "ocr":
            yield peers.Peer(member.name, str(member.socket), "ocr")
        elif facts.tasks[0] == "generate" and facts.can_chat:
            yield peers.Peer(member.name, str(member.socket), "chat", facts.max_images)


def _cores() -> int:
    """As in vLLM, the two threads of a core count once."""
    threads = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    return max(len(os.sched_getaffinity(0)) // max(threads, 1), 1)
