"""How any of the server's processes tells the supervisor what to show of the start.

A cue is a line on standard output, so it stays in order with the log. `runtime/screen.py` reads it.
"""

import contextlib
import os
from typing import Literal

# Set where a supervisor reads the cues.
VARIABLE = "_GALLEY_CUES"
# ASCII's record separator. The log's formats escape it, so no client's text has one.
MARK = "\x1e"

Kind = Literal[
    "format",  # the log's, which comes first
    "hold",  # from now on, keep back what is not marked `show`; if "brief", the phases too
    "show",  # a line of the log that even a quiet start shows
    "phase",  # what is running now
    "download",  # how far it is; empty once it is over
    "reveal",  # show what was kept back, and hold no more
    "end",  # the start is over: forget what was kept back
    "stop",  # the engine is about to stop: if the start was quiet, hold again
]


def send(kind: Kind, text: str = "") -> None:
    if VARIABLE in os.environ:
        with contextlib.suppress(OSError):
            os.write(1, f"{line(kind, ' '.join(text.split()))}\n".encode(errors="replace"))


def line(kind: Kind, text: str) -> str:
    return f"{MARK}{kind} {text}"
