"""A worker process: runs the calls that arrive on its socket, one at a time."""

import contextlib
import ctypes
import os
import pickle
import pkgutil
import resource
import signal
import socket
import struct
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from galley.server.core.errors import ApiError

LENGTH = struct.Struct("<Q")
MAX_MEMORY = 3 << 30
# A socket passes a few of these in a turn of the frontend's loop, while the worker waits.
_LARGE = 64 << 10
_PR_SET_PDEATHSIG = 1


def main(descriptor: int, spill: int, parent: int) -> None:
    """A reply's large arrays go into the file `spill`, one after another."""
    _set_limits(parent)
    warnings.simplefilter("ignore")  # Pillow warns about users' files.
    with (
        contextlib.suppress(ConnectionError),
        socket.socket(fileno=descriptor) as channel,
        channel.makefile("rb") as incoming,
    ):
        while len(header := incoming.read(LENGTH.size)) == LENGTH.size:
            reply = _packed(_run(incoming.read(LENGTH.unpack(header)[0])), spill)
            channel.sendall(LENGTH.pack(len(reply)))
            channel.sendall(reply)


def load(modules: tuple[str, ...]) -> None:
    """A call that only imports."""
    for name in modules:
        pkgutil.resolve_name(name)


def _packed(outcome: tuple[str, Any], spill: int) -> bytes:
    sizes: list[int] = []

    def stays(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        with contextlib.suppress(OSError):  # With a full disk, the socket takes it.
            if len(data) >= _LARGE and os.pwrite(spill, data, sum(sizes)) == len(data):
                sizes.append(len(data))
                return False
        return True

    rest = pickle.dumps(outcome, protocol=5, buffer_callback=stays)
    return pickle.dumps((sizes, rest))


def _run(call: bytes) -> tuple[str, Any]:
    try:
        function, arguments = pickle.loads(call)
        return "done", function(*arguments)
    except ApiError as error:
        return "refused", (error.status, error.message, error.code, error.param)
    except MemoryError:
        return "failed", f"it needed more than {MAX_MEMORY >> 30} GiB of memory"
    except Exception as error:
        traceback.print_exc()
        return "bug", type(error).__name__


def _set_limits(parent: int) -> None:
    # A service manager signals every process, while the server still has pages to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # The limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    if sys.platform == "linux":
        # Die with the parent: a worker stuck in C code never sees its socket close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):  # The OOM killer should pick a worker, not the engine.
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        sys.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
