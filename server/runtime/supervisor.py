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

from galley.server.core.attempt import Attempt, StartAgain
from galley.server.runtime.relay import Relay

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def supervise(serve: Callable[[], int]) -> int | Attempt:
    """The exit code, or the attempt that `serve` asked for by raising StartAgain."""
    watched, held = os.pipe()
    relay = Relay()
    # Held back until each side has its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    child = os.fork()
    if child == 0:
        os.close(held)
        _run_child(serve, watched, relay)
    os.close(watched)
    relay.start()
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # As a container's first process we inherit orphans too.
    while (ended := os.wait())[0] != child:
        pass
    # A signal from here on waits for the next attempt, if there is one.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    relay.finish(failed=ended[1] != 0 and relay.message is None)
    os.close(held)
    if isinstance(relay.message, Attempt):
        return 0 if stopping else relay.message
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def leave(code: int) -> NoReturn:
    """Exit now. A thread that is stuck in vLLM's start-up would hold up a normal exit."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _run_child(serve: Callable[[], int], parent: int, relay: Relay) -> NoReturn:
    code = 1
    try:
        os.setsid()
        relay.enter()
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: leave(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        code = serve()
    except StartAgain as again:
        relay.tell(again.attempt)
    except BaseException:
        traceback.print_exc()
    leave(code)


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)
