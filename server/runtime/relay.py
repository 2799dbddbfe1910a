"""Passes on all that the server's processes print, with the secrets hidden.

They all inherit its pipes, so this holds for every logger and log config, for raw tracebacks and
for native code.
"""

import contextlib
import os
import threading
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from galley.recipes import secrets
from galley.server.core import cues
from galley.server.runtime.screen import Screen

# A process outside the server's group may hold a pipe open, or nobody may be reading the log.
LAST_LINES_SECONDS = 5.0


class Relay:
    """Made before the fork. Then the child calls `enter`, and the parent `start`."""

    def __init__(self) -> None:
        self.message: Any = None  # the child's last, other than secrets
        self._inbox, self._outbox = Pipe(duplex=False)
        # Where both lead to one file, one pipe keeps their lines in order.
        self._pipes = {1: os.pipe()} | ({} if os.path.sameopenfile(1, 2) else {2: os.pipe()})
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._complained = False
        self._screen = Screen(self._write, terminal=os.isatty(1))

    def enter(self) -> None:
        for target in (1, 2):
            os.dup2(self._pipes.get(target, self._pipes[1])[1], target)
        for ends in self._pipes.values():
            for end in ends:
                os.close(end)
        self._inbox.close()
        secrets.share = self.tell
        os.environ[cues.VARIABLE] = "1"

    def tell(self, message: Any) -> None:
        self._outbox.send(message)

    def start(self) -> None:
        self._outbox.close()
        for _, end in self._pipes.values():
            os.close(end)
        self._thread.start()

    def finish(self, *, failed: bool) -> None:
        """Returns when every process that could print has ended, and so has freed its memory."""
        self._thread.join(LAST_LINES_SECONDS)
        if not self._thread.is_alive():
            self._screen.close(reveal=failed)

    def _run(self) -> None:
        targets = {source: target for target, (source, _) in self._pipes.items()}
        unfinished = {source: bytearray() for source in targets}
        while unfinished:
            sources: list[Any] = [*unfinished] if self._inbox.closed else [*unfinished, self._inbox]
            wait(sources, self._screen.timeout)
            # Standard output is read last and shown first, so that no error overtakes a cue.
            chunks = {
                each: os.read(each, 1 << 16) for each in reversed(unfinished) if wait([each], 0)
            }
            # Only now: a secret is told before it can be printed.
            self._listen()
            for source, chunk in reversed(chunks.items()):
                # Whole lines, so that no secret is cut in two.
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                if end or not chunk:
                    lines = (unfinished[source] + chunk[:end]).decode(errors="surrogateescape")
                    self._screen.feed(targets[source], secrets.hide(lines))
                    unfinished[source].clear()
                unfinished[source] += chunk[end:]
                if not chunk:
                    del unfinished[source]
                    os.close(source)
            self._screen.tick()

    def _listen(self) -> None:
        try:
            while not self._inbox.closed and self._inbox.poll():
                if isinstance(message := self._inbox.recv(), set):
                    secrets.adopt(message)
                else:
                    self.message = message
        except (EOFError, OSError):
            self._inbox.close()

    def _write(self, target: int, text: str) -> None:
        data = text.encode(errors="surrogateescape")
        try:
            while data:
                data = data[os.write(target, data) :]
        except OSError as error:  # A lost log is no reason to stop serving.
            if not self._complained:
                self._complained = True
                with contextlib.suppress(OSError):
                    os.write(2, f"galley: cannot write the log: {error.strerror}.\n".encode())
