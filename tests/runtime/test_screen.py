"""What a start shows: the real log and supervisor, around a stand-in for the engine."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import pytest

from galley.server.core import cues
from galley.server.runtime import screen

PROGRAM = """
import logging, os, sys, time, warnings
from galley.server.core import cues, logs
from galley.server.runtime.supervisor import supervise

def serve():
    ending, style, *stop = sys.argv[1:]
    logs.configure(style)
    cues.send("format", style)
    cues.send("hold")
    vllm = logging.getLogger("vllm.config")
    for _ in range(2):
        cues.send("phase", "Loading the weights")
        vllm.warning("Casting to float16.\\nSee --dtype.")
    cues.send("download", "1 of 2 MB downloaded")
    vllm.info("chatter")
    vllm.warning("Enforce eager set, disabling torch.compile")
    warnings.warn("a library's own", FutureWarning)
    os.write(1, b"a bar with no newline")
    time.sleep(0.1)
    if ending == "crash":
        os.kill(os.getpid(), 9)
    cues.send(ending)
    logging.getLogger("galley").info("Ready\\nURL")
    vllm.warning("Casting to float16.\\nSee --dtype.")
    vllm.info("later \\x1ehold ")
    print("native")
    if stop:
        cues.send("stop")
        vllm.info("tearing down")
        vllm.warning("A worker had to be killed.")
        return int(stop[0])
    return 0

sys.exit(supervise(serve))
"""
CHATTER = ("chatter", "Enforce eager", "a library's own", "a bar")


def run(ending, style="text", *stop, stdout=subprocess.PIPE):
    env = {name: value for name, value in os.environ.items() if "VLLM_" not in name}
    command = [sys.executable, "-uc", PROGRAM, ending, style, *stop]
    options = {"stdout": stdout, "stderr": subprocess.STDOUT, "env": env | {"TERM": "xterm"}}
    return subprocess.run(command, text=True, timeout=60, **options).stdout


def test_a_good_start_shows_phases_and_useful_warnings_once_and_then_everything():
    lines = re.sub(r"(?m)^[\d: -]{15}| \(\d+ s\)", "", run("end")).splitlines()

    warning = ["WARNING vllm: Casting to float16.", "  See --dtype."]
    start = ["INFO galley: Loading the weights", *warning, "INFO galley: Ready", "  URL"]
    assert lines == [*start, *warning, "INFO vllm: later \\x1ehold ", "native"]


def test_a_json_log_has_only_records():
    *lines, last = run("end", "json").splitlines()

    messages = [json.loads(line)["message"][:7] for line in lines]
    assert (messages, last) == (
        ["Loading", "Casting", "Ready\nU", "Casting", "later \x1e"],
        "native",
    )


@pytest.mark.parametrize("ending", ["reveal", "crash"])
def test_a_failed_start_shows_what_was_kept_back(ending):
    log = run(ending)

    assert [words for words in CHATTER if words in log] == list(CHATTER)
    assert cues.MARK not in log


@pytest.mark.parametrize(
    ("ending", "code", "shown"), [("end", "0", False), ("end", "1", True), ("reveal", "0", True)]
)
def test_a_good_stop_after_a_quiet_start_shows_only_warnings(ending, code, shown):
    log = run(ending, "text", code)

    assert "A worker had to be killed." in log
    assert ("tearing down" in log) == shown


def test_a_terminal_has_one_line_for_the_phase_which_the_summary_replaces():
    ours, theirs = pty.openpty()
    run("end", stdout=theirs)
    os.close(theirs)
    written = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            written += chunk

    assert re.search(rb"Loading the weights \(\d+ s; 1 of 2 MB downloaded\)\r\x1b\[K", written)
    left = re.sub(rb"[^\n]*\r\x1b\[K", b"", written).decode()
    assert "Ready" in left
    assert not [words for words in ("Loading", *CHATTER) if words in left]


def test_a_start_of_an_hour_reminds_a_file_only_a_few_times(monkeypatch):
    now, lines = 0, []
    monkeypatch.setattr(screen.time, "monotonic", lambda: now)
    monkeypatch.setattr(screen, "BEGAN", 0)
    shown = screen.Screen(lambda _, text: lines.append(text), terminal=False)
    shown.feed(1, cues.line("phase", "Downloading") + "\n" + cues.line("download", "half") + "\n")
    while now < 3600:
        now += 1
        shown.tick()

    assert len(lines) == 5
    assert "Still at it: Downloading (31 s; half)" in lines[1]
