"""A pool of worker processes in which a crash or a hang fails only one call.

ProcessPoolExecutor cannot stop a running call, and one dead worker breaks it. anyio.to_process
leaks a worker whose call is cancelled while it starts. Both import from the current folder.
"""

import asyncio
import itertools
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple, cast

from galley.server.core.errors import ApiError
from galley.server.documents.worker import LENGTH

TIMEOUT = 60.0
_COMMAND = (sys.executable, "-P", "-m", "galley.server.documents.worker")
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# glibc would give each picture's memory back, and take a fault on every 4 KiB of the next.
_ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class WorkerError(ApiError):
    """A call crashed its worker, hung it or ran out of memory."""

    def __init__(self, cause: str) -> None:
        message = f"The file could not be processed: {cause}. Print it to a new PDF and try again."
        super().__init__(400, message, code="invalid_document", param="document")


class WorkerBugError(ApiError):
    """Our own code raised in a worker, which has logged the traceback."""

    def __init__(self, name: str) -> None:
        message = f"An internal error in Galley ({name}). The log has the details."
        super().__init__(500, message, code="internal_error")


def default_count() -> int:
    """At least two, so that a page that hangs does not block all others."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(cores * 3 // 4, 2), 12)


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._spill = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with theirs:
            shared = [theirs.fileno(), self._spill.fileno()]
            self.process = subprocess.Popen(
                [*_COMMAND, *map(str, shared), str(os.getpid())],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,
            )

    async def call(self, call: bytes) -> Any:
        await asyncio.get_running_loop().sock_sendall(self._socket, LENGTH.pack(len(call)) + call)
        (length,) = LENGTH.unpack(await self._receive(LENGTH.size))
        sizes, reply = pickle.loads(await self._receive(length))
        # Mapped memory is not cleared under the GIL, and goes back to the system with its array.
        arrays = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for size in sizes]
        for array, start in zip(arrays, itertools.accumulate([0, *sizes]), strict=False):
            os.preadv(self._spill.fileno(), [array], start)
        return pickle.loads(reply, buffers=arrays)

    async def _receive(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data

    def kill(self) -> int:
        self.process.kill()
        self._socket.close()
        self._spill.close()
        return self.process.wait()


class WorkerPool:
    """Workers start when first needed, and die with the thread that runs the event loop."""

    def __init__(self, count: int | None = None, timeout: float = TIMEOUT) -> None:
        self._slots = asyncio.Semaphore(count or default_count())
        self._timeout = timeout
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False

    async def run(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Call a module-level function in a worker. An ApiError from it is raised here."""
        async with self._slots:
            outcome, value = await self._call(pickle.dumps((function, arguments)))
        if outcome == "refused":
            status, message, code, param = value
            raise ApiError(status, message, code=code, param=param)
        if outcome != "done":
            raise WorkerBugError(value) if outcome == "bug" else WorkerError(value)
        return cast(_Result, value)

    def close(self) -> None:
        self._closed = True
        for worker in self._busy:
            worker.process.kill()  # Its call closes the socket.
            worker.process.wait()
        while self._idle:
            self._idle.pop().kill()

    async def _call(self, call: bytes) -> Any:
        self._busy.add(worker := self._take())
        reply = None
        try:
            async with asyncio.timeout(self._timeout):
                reply = await worker.call(call)
        except TimeoutError:
            raise WorkerError(f"a page took more than {self._timeout:g} seconds") from None
        except ConnectionError:
            self._check_open()
            code = worker.kill()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerError(f"it crashed the renderer ({how})") from None
        finally:
            self._busy.remove(worker)
            # Killing the worker is the only way to stop a cancelled call.
            if reply is None or self._closed:
                worker.kill()
            else:
                self._idle.append(worker)
        return reply

    def _take(self) -> _Worker:
        self._check_open()
        while self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            worker.kill()
        return _Worker()

    def _check_open(self) -> None:
        if self._closed:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
