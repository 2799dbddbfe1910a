"""The process of one model's `galley serve`, whose log goes into ours under the model's name."""

import contextlib
import os
import re
import subprocess
import threading
from typing import IO

import orjson

# Its supervisor has already waited for the last lines of the processes below it.
LAST_LINES_SECONDS = 2.0
_FAILED = re.compile(
    rb'galley: cannot start\. (.+)|\{"time".*"message":("Cannot start: (?:[^"\\]|\\.)*")'
)


class Process(subprocess.Popen[bytes]):
    def __init__(
        self, words: list[str], environment: dict[str, str], name: str, as_json: bool
    ) -> None:
        pipe = subprocess.PIPE
        super().__init__(words, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        self.failure = ""  # why it could not start, if it has said so
        self._name = name.encode(errors="replace")
        self._field = orjson.dumps({"model": self._name.decode()})[:-1] + b"," if as_json else None
        self._threads = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((self.stdout, 1), (self.stderr, 2))
        ]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        """Blocks. Its supervisor's death ends every process of that server."""
        self.kill()
        self.wait()
        for thread in self._threads:
            thread.join(LAST_LINES_SECONDS)

    def _relay(self, source: IO[bytes], target: int) -> None:
        with source:
            for line in source:
                if found := _FAILED.match(line):
                    text = found[1].decode(errors="replace") if found[1] else orjson.loads(found[2])
                    self.failure = text.removeprefix("Cannot start: ")
                data = self._labelled(line)
                with contextlib.suppress(OSError):  # A lost log is no reason to stop serving.
                    while data:
                        data = data[os.write(target, data) :]

    def _labelled(self, line: bytes) -> bytes:
        if self._field is not None and line.startswith(b'{"'):
            return self._field + line[1:]
        return b"[%b] %b\n" % (self._name, line.rstrip()) if line.strip() else b""
