"""What the operator sees of the log while the server starts and stops, as the cues direct.

A terminal has one line for the running phase, which is redrawn. A file gets a line for each phase.
"""

import logging
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable
from typing import get_args

from galley.server.core import cues, logs

# When the command began, near enough.
BEGAN = time.monotonic()
TICK_SECONDS = 0.5
# After this much silence a file is told that the start goes on. Each reminder triples it.
REMINDER_SECONDS = 30.0
# Pieces of the log that are kept back, most of them one line. The oldest are dropped.
MAX_HELD = 20_000
_CUE = re.compile(f"{cues.MARK}({'|'.join(get_args(cues.Kind))}) (.*)\n")
_ERASE = "\r\x1b[K"
# A record's time, level and process.
_HEADING = re.compile(r'^[\d: -]+ [A-Z]+ \w+( \(.*?\))?: |^\{"time":.*?"message":')


class Screen:
    def __init__(self, write: Callable[[int, str], None], *, terminal: bool) -> None:
        """`write` takes 1 or 2, for standard output or error."""
        self._write = write
        self._terminal = terminal and os.environ.get("TERM") != "dumb"
        self._formatter: logging.Formatter = logs.TextFormatter()
        self._quiet = self._holding = self._brief = self._drawn = self._repeated = False
        self._held: deque[tuple[int, str]] = deque(maxlen=MAX_HELD)
        self._seen: set[str] = set()
        self._phase = self._download = ""
        self._last_line = time.monotonic()
        self._patience = REMINDER_SECONDS

    @property
    def timeout(self) -> float | None:
        """How soon `tick` is due."""
        return TICK_SECONDS if self._phase else None

    def feed(self, target: int, lines: str) -> None:
        """Whole lines, as a process printed them."""
        first, *rest = _CUE.split(lines) if cues.MARK in lines else [lines]
        self._pass_on(target, first)
        for kind, text, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            self._follow(kind, text)
            self._pass_on(target, after)

    def tick(self) -> None:
        if not self._phase:
            return
        if self._terminal and self._holding:
            text = self._status()[: shutil.get_terminal_size().columns - 1]
            self._write(1, _ERASE + text)
            self._drawn = True
        elif time.monotonic() - self._last_line > self._patience:
            self._patience *= 3
            self._log(f"Still at it: {self._status()}")

    def close(self, *, reveal: bool) -> None:
        self._follow("reveal" if reveal else "end", "")
        self._phase = ""

    def _follow(self, kind: str, text: str) -> None:
        if kind == "format" and text == "json":
            self._formatter, self._terminal = logs.JsonFormatter(), False
        elif kind == "hold":
            self._quiet = self._holding = True
            self._brief = text == "brief"
        elif kind == "stop":
            self._holding = self._quiet
        elif kind == "show":
            self._show_once(text)
        elif kind == "download":
            self._download = text
        elif kind == "phase" and text not in self._seen:  # Each engine core sends its own.
            self._seen.add(text)
            self._phase = text
            if not (self._holding and (self._terminal or self._brief)):
                self._log(self._status())
        elif kind in ("reveal", "end"):
            self._show(1, "")
            self._holding = False
            self._quiet &= kind == "end"
            self._phase = self._phase if kind == "reveal" else ""
            for target, lines in self._held if kind == "reveal" else ():
                self._show(target, lines)
            self._held.clear()

    def _show_once(self, line: str) -> None:
        """Each of vLLM's processes repeats the warnings about the config."""
        if not line.startswith(" "):  # An indented line continues its record.
            message = _HEADING.sub("", line)
            self._repeated = self._holding and message in self._seen
            if self._holding:
                self._seen.add(message)
        if not self._repeated:
            self._show(1, f"{line}\n")

    def _pass_on(self, target: int, lines: str) -> None:
        if lines and self._holding:
            self._held.append((target, lines))
        elif lines:
            self._show(target, lines)

    def _status(self) -> str:
        download = f"; {self._download}" if self._download else ""
        return f"{self._phase} ({time.monotonic() - BEGAN:.0f} s{download})"

    def _log(self, text: str) -> None:
        record = logging.LogRecord("galley", logging.INFO, "", 0, text, None, None)
        self._show(1, self._formatter.format(record) + "\n")

    def _show(self, target: int, lines: str) -> None:
        if self._drawn:
            self._write(1, _ERASE)
            self._drawn = False
        self._last_line = time.monotonic()
        self._write(target, lines)
