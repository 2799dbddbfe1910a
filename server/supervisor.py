"""Runs the server in a process group of its own, under a small parent.

vLLM's processes abort their work on SIGTERM, so a signal to the user's group (Ctrl-C, a process
manager) must not reach them. The parent passes it to the server alone, and whatever way the
server ends, removes what is left of its group.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def supervise(serve: Callable[[], int]) -> int:
    watched, held = os.pipe()
    # Held back until each side has its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    child = os.fork()
    if child == 0:
        os.close(held)
        _run_child(serve, watched)
    os.close(watched)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: _send(os.kill, child, signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # As a container's first process we inherit orphans too.
    while (ended := os.wait())[0] != child:
        pass
    _send(os.killpg, child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def leave(code: int) -> NoReturn:
    """Exit now. A thread that is stuck in vLLM's start-up would hold up a normal exit."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _run_child(serve: Callable[[], int], parent: int) -> NoReturn:
    code = 1
    try:
        os.setsid()
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: leave(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        code = serve()
    except BaseException:
        traceback.print_exc()
    leave(code)


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _send(send: Callable[[int, int], None], target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        send(target, number)
