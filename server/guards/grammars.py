"""Tries each new output grammar in another process before vLLM sees it.

xgrammar is native code that cannot be interrupted. A schema of 20 KB can keep it busy for minutes,
and a deeply nested `pattern` overflows its stack, which ends whichever process called it.
"""

import asyncio
import functools
import hashlib
import json
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from galley.server.errors import ApiError, invalid
from galley.server.guards.limits import Limits

KINDS = ("json", "regex", "choice", "grammar", "structural_tag")
REMEMBERED = 4096


class Grammars:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._verdicts: OrderedDict[bytes, bytes] = OrderedDict()
        # One thread owns the process; trials that nobody waits for any more leave its queue.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammars")

    async def check(self, constraint: Any) -> None:
        """Refuse `constraint`, vLLM's StructuredOutputsParams, if compiling it would do harm.

        One that is merely wrong passes: vLLM explains that better.
        """
        for kind in KINDS:
            if not (spec := getattr(constraint, kind, None)):
                continue
            line = json.dumps([kind, spec]).encode() + b"\n"
            digest = hashlib.sha256(line).digest()
            verdict = self._verdicts.get(digest)
            if verdict is None:
                loop = asyncio.get_running_loop()
                verdict = await loop.run_in_executor(self._thread, self._try, digest, line)
            if verdict == b"slow":
                what = "The output's schema or grammar takes too many seconds to compile"
                raise self._limits.exceeded("schema_seconds", what)
            if verdict != b"ok":
                raise invalid(
                    "The output's schema or grammar is too deeply nested or too large to compile. "
                    "Simplify it.",
                    code="schema_too_complex",
                )

    def close(self) -> None:
        """End the process now. It also ends by itself with this one."""
        if (process := self.__dict__.pop("_process", None)) is not None:
            process.kill()
            process.communicate()

    @functools.cached_property
    def _process(self) -> subprocess.Popen[bytes]:
        script = Path(__file__).with_name("grammar_trial.py")
        return subprocess.Popen(
            [sys.executable, "-P", str(script), str(self._limits.schema_seconds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A SIGTERM to the server's group must leave it to the requests that are draining.
            start_new_session=True,
        )

    def _try(self, digest: bytes, line: bytes) -> bytes:
        if digest in self._verdicts:
            return self._verdicts[digest]
        if self._process.poll() is not None:
            self.close()
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            unsent = memoryview(line)
            while unsent:
                unsent = unsent[process.stdin.write(unsent) :]
            verdict = process.stdout.readline().strip()
        except (OSError, ValueError):
            verdict = b""
        if not verdict:
            self.close()
            message = "The grammar could not be checked; the server's log has the cause."
            raise ApiError(500, message, code="internal_error")
        self._verdicts[digest] = verdict
        if len(self._verdicts) > REMEMBERED:
            self._verdicts.popitem(last=False)
        return verdict
