"""One model's server as the front sees it: started, watched, and restarted when it fails."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import orjson

from galley.recipes.secrets import masked
from galley.server.core import shares
from galley.server.core.errors import StartupError
from galley.server.core.shares import Need
from galley.server.core.types import Json
from galley.server.http.middleware.behind_front import FACTS
from galley.server.several import link, metrics
from galley.server.several.division import Divider
from galley.server.several.plans import Plan
from galley.server.several.process import Process

logger = logging.getLogger("galley")

POLL_SECONDS = 0.25
ANSWER_SECONDS = 5.0
# A server whose probe has failed for this long is killed, as a kubelet would.
SICK_SECONDS = 60.0
# The wait before a restart doubles from the first to the last, unless the model had served a while.
FIRST_DELAY, LAST_DELAY = 1.0, 300.0
STABLE_SECONDS = 600.0


@dataclass(frozen=True)
class Facts:
    """What `BehindFront` tells of a loaded model."""

    cards: list[Json]
    tasks: list[str]  # The first is its kind.
    controls: list[str]
    can_chat: bool
    max_images: int
    recipe: Json
    version: str


class Member:
    facts: Facts  # from the first time that it is ready

    def __init__(self, index: int, plan: Plan, folder: Path, on_change: Callable[[], None]) -> None:
        self.name: str = masked(plan.names[0])
        self.socket = folder / f"{index}.sock"
        self.status: Literal["loading", "ready", "restarting"] = "loading"
        self.process: Process | None = None
        self._index = index
        self._plan = plan
        self._on_change = on_change
        metrics.UP.labels(self.name)
        metrics.RESTARTS.labels(self.name)

    async def run(self, spawn: Callable[[list[str], str], Process], divider: Divider) -> None:
        """Until it is cancelled. Only a failure of the first start is raised."""
        words = self._plan.words(self.socket.with_suffix(".yaml"))
        words += ["--uds", str(self.socket), "--ssl-certfile=", "--ssl-keyfile="]
        delay = FIRST_DELAY
        while True:
            try:
                served, ending = await self._run_once(spawn(words, self.name), divider)
            except OSError as error:  # as when there is no memory for a process
                served, ending = 0.0, str(error)
            if self.status == "loading":
                # Again, since the other models' last lines will follow its own.
                cause = (self.process and self.process.failure) or f"It stopped ({ending})."
                raise StartupError(
                    f"{self.name}: {cause} Any flag outside `models:` in --config applies to "
                    "every model."
                )
            delay = FIRST_DELAY if served > STABLE_SECONDS else delay
            logger.error("%s has stopped (%s). Restarting it in %g s.", self.name, ending, delay)
            await asyncio.sleep(delay)
            metrics.RESTARTS.labels(self.name).inc()
            delay = min(2 * delay, LAST_DELAY)

    async def refresh(self) -> bool:
        """Adapters come and go. False if the facts are still the old ones."""
        data = orjson.loads(await link.get(self.socket, FACTS, ANSWER_SECONDS) or b"{}")
        if "cards" in data:
            self.facts = Facts(**data)
        return "cards" in data

    async def _run_once(self, process: Process, divider: Divider) -> tuple[float, str]:
        """For how many seconds it served, and how it ended."""
        self.process, served = process, 0.0
        try:
            if await self._load(process, divider):
                began = time.monotonic()
                await self._serve(process)
                served = time.monotonic() - began
        except OSError:
            process.kill()
            raise
        await asyncio.to_thread(process.finish)
        for file in (shares.need_file(self.socket), shares.share_file(self.socket)):
            file.unlink(missing_ok=True)
        return served, f"exit code {process.returncode}"

    async def _load(self, process: Process, divider: Divider) -> bool:
        while (asked := shares.read(shares.need_file(self.socket))) is None:
            if process.poll() is not None:
                return False
            await asyncio.sleep(POLL_SECONDS)
        need = Need(**asked)
        if "gpu-memory-utilization" in self._plan.own:
            need = replace(need, is_own=True)
        async with divider.loading(self._index, need) as share:
            shares.publish(shares.share_file(self.socket), share)
            while process.poll() is None:
                if await self._probe() == "ready" and await self.refresh():
                    return True
                await asyncio.sleep(POLL_SECONDS)
        return False

    async def _serve(self, process: Process) -> None:
        """Until its process has ended, or must be killed."""
        self._set_status("ready")
        well_at = time.monotonic()
        while process.poll() is None and time.monotonic() - well_at < SICK_SECONDS:
            status = await self._probe()
            if status == "ready":
                well_at = time.monotonic()
            if status in ("ready", "failed", "draining"):  # One that is stuck may only be busy.
                self._set_status("ready" if status == "ready" else "restarting")
            await asyncio.sleep(4 * POLL_SECONDS)
        self._set_status("restarting")

    async def _probe(self) -> str | None:
        body = await link.get(self.socket, "/health", ANSWER_SECONDS)
        return str(orjson.loads(body)["status"]) if body else None

    def _set_status(self, status: Literal["ready", "restarting"]) -> None:
        if status != self.status:
            self.status = status
            metrics.UP.labels(self.name).set(status == "ready")
            self._on_change()
