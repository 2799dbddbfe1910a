"""Starts processes as copies of one that has imported vLLM and done nothing else.

Whatever `multiprocessing` would spawn is forked from that copy instead: the engine cores, their
workers and the other frontends. As under spawn, each gets its parent's variables and pickled
arguments, and none of its threads, sockets or devices.

The standard library's fork server would import vLLM again, and only its own parent can use it.
"""

import atexit
import contextlib
import io
import logging
import os
import pickle
import signal
import socket
import struct
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import context, popen_forkserver, reduction, resource_tracker, spawn, util
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from galley.recipes import secrets

logger = logging.getLogger(__name__)

# As `popen_forkserver` reads a pid and an exit code.
_NUMBER = struct.Struct("q")
_MAX_DESCRIPTORS = 253
# The dynamic linker, Python and the libraries of threads read these before our code runs.
_NATIVE = (
    "LD_",
    "GLIBC_",
    "MALLOC_",
    "PYTHON",
    "OMP_",
    "GOMP_",
    "KMP_AFFINITY",
    "MKL_",
    "OPENBLAS_",
)
# In a forked process: the descriptors that came with its arguments.
_received: list[int] = []


@contextlib.contextmanager
def variables_read() -> Iterator[set[str]]:
    """Collects the names of the variables that Python code reads meanwhile."""
    names: set[str] = set()
    plain = type(os.environ)

    def read(self: Any, name: str) -> str:
        names.add(name)
        return plain.__getitem__(self, name)

    os.environ.__class__ = type("Watched", (plain,), {"__getitem__": read})
    try:
        yield names
    finally:
        os.environ.__class__ = plain


class ForkServer:
    """Make it while no other thread is at work.

    A copy has already acted on the variables in `read`. If one of them has changed when a process
    is asked for, that one is spawned after all. `settled` says which changes do not count, since
    `adapt` makes up for them in the copy.
    """

    def __init__(
        self,
        read: set[str],
        settled: Callable[[str], bool],
        adapt: Callable[[], None],
        close: Iterable[socket.socket] = (),
    ) -> None:
        self._read, self._settled, self._adapt = read, settled, adapt
        self._variables = dict(os.environ)
        self._executable = spawn.get_executable()
        self._spawn = context.SpawnProcess._Popen
        resource_tracker.ensure_running()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        context.SpawnProcess._Popen = staticmethod(self._start)  # type: ignore
        util._flush_std_streams()  # type: ignore[attr-defined]
        if os.fork() == 0:
            try:
                for sock in close:
                    sock.close()
                self._serve(theirs)
            finally:
                os._exit(1)
        theirs.close()

    def _start(self, process: BaseProcess) -> Any:
        if spawn.get_executable() != self._executable:  # as under --numa-bind
            return self._spawn(process)
        changed = {name for name, _ in os.environ.items() ^ self._variables.items()}
        stale = [name for name in changed if name in self._read or name.startswith(_NATIVE)]
        if stale := sorted(name for name in stale if not self._settled(name)):
            logger.info("%s imports vLLM anew, for %s", process.name, ", ".join(stale))
            return self._spawn(process)
        return _Forked(process, self._requests)

    def _serve(self, requests: socket.socket) -> NoReturn:
        """Until the supervisor ends the process group."""
        atexit._clear()  # These are the frontend's, and one removes its files.
        secrets.share = None
        # A service manager signals every process, while the engine still has requests to finish.
        # Blocked and not ignored, so that a child loses none that comes just after its fork.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        statuses: dict[int, int] = {}
        while True:
            if woken in wait([requests, woken]):
                woken.recv(4096)
                _report_ends(statuses)
                continue
            status, data, *passed = socket.recv_fds(requests, 1, _MAX_DESCRIPTORS)[1]
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                for sock in (requests, woken, wake):
                    sock.close()
                util.close_fds(status, *statuses.values())  # type: ignore[attr-defined]
                _run(data, passed, self._adapt)
            util.close_fds(data, *passed)  # type: ignore[attr-defined]
            statuses[pid] = status
            _tell(status, pid)


class _Forked(popen_forkserver.Popen):
    """`sentinel` is a pipe that brings the pid, and at last the exit code."""

    def __init__(self, process: BaseProcess, requests: socket.socket) -> None:
        self._requests = requests
        self._passed: list[int] = []
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._passed.append(fd)
        return len(self._passed) - 1

    class DupFd:
        def __init__(self, index: int) -> None:
            self._index = index

        def detach(self) -> int:
            return _received[self._index]

    def _launch(self, process: BaseProcess) -> None:
        message = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(spawn.get_preparation_data(process.name), message)
            reduction.dump(process, message)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, status = os.pipe()
        data, feed = os.pipe()
        # The child knows by `feed` that we are alive.
        close = util.close_fds  # type: ignore[attr-defined]
        self.finalizer = util.Finalize(self, close, (feed, self.sentinel))
        try:
            socket.send_fds(self._requests, [b"."], [status, data, *self._passed])
        finally:
            close(status, data)
        with open(feed, "wb", closefd=False) as pipe:
            pickle.dump((dict(os.environ), message.getvalue()), pipe)
        (self.pid,) = _NUMBER.unpack(os.read(self.sentinel, _NUMBER.size))


def _run(data: int, passed: list[int], adapt: Callable[[], None]) -> NoReturn:
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        _received[:] = passed
        with open(data, "rb", closefd=False) as pipe:
            variables, pickled = pickle.load(pipe)
        # Only the changes, as in `set_environment`.
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
        adapt()
        message = io.BytesIO(pickled)
        spawn.prepare(pickle.load(message))
        code = pickle.load(message)._bootstrap(data)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _report_ends(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, outcome = os.waitpid(pid, os.WNOHANG)
        if ended:
            _tell(statuses[pid], os.waitstatus_to_exitcode(outcome))
            os.close(statuses.pop(pid))


def _tell(status: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # Whoever asked for the process has gone.
        os.write(status, _NUMBER.pack(number))
