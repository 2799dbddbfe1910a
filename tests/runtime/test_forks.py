"""The fork server, under a supervisor as in the server, with a stand-in for vLLM's import."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, multiprocessing, os, socket, sys, tempfile, time
from pathlib import Path
from galley.server.core.limits import Limits
from galley.server.core.settings import Settings
from galley.server.runtime import environment, forks
from galley.server.runtime.supervisor import supervise

spawn = multiprocessing.get_context("spawn")
imported = adapted = False

def describe(pipe, nested=False):
    pipe.send(ask() if nested else [imported, adapted, os.getenv("EARLY"), os.getenv("LATE")])

def ask(nested=False):
    ours, theirs = spawn.Pipe()
    (process := spawn.Process(target=describe, args=(theirs, nested))).start()
    theirs.close()
    answer = ours.recv()
    process.join()
    return answer

def add(lock, numbers):
    import setproctitle
    setproctitle.setproctitle("adder")
    assert open("/proc/self/comm").read() == "adder\\n"
    with lock:
        numbers[0] += 7
    sys.exit(3)

def adapt():
    global adapted
    adapted = True

def serve():
    global imported
    environment.set_environment(Settings(), Limits(), Path(), ())
    with forks.variables_read() as read:
        imported = not os.getenv("EARLY")
    scratch = tempfile.TemporaryDirectory()
    port, peer = socket.socketpair()
    forks.ForkServer(read, lambda name: name == "OMP_NUM_THREADS", adapt, close=[port])
    os.environ.update(LATE="late", OMP_NUM_THREADS="7")
    seen = {"child": ask(), "grandchild": ask(nested=True)}

    lock, numbers = spawn.Lock(), spawn.RawArray("q", 1)
    (adder := spawn.Process(target=add, args=(lock, numbers))).start()
    (sleeper := spawn.Process(target=time.sleep, args=(60,))).start()
    adder.join()
    port.close()
    seen["closed"] = peer.recv(1) == b""
    sleeper.terminate()
    sleeper.join()
    seen |= {"sum": numbers[0], "codes": [adder.exitcode, sleeper.exitcode]}
    seen["scratch"] = os.path.isdir(scratch.name)

    os.environ["MALLOC_ARENA_MAX"] = "3"
    seen["native"] = ask()
    del os.environ["MALLOC_ARENA_MAX"]
    os.environ["EARLY"] = "early"
    seen["stale"] = ask()
    print(json.dumps(seen))
    return 0

if __name__ == "__main__":
    sys.exit(supervise(serve))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    (program := tmp_path_factory.mktemp("forks") / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_process_has_the_imports_and_its_parents_latest_variables(seen):
    assert seen["child"] == seen["grandchild"] == [True, True, None, "late"]


def test_memory_is_shared_and_each_end_is_reported(seen):
    assert (seen["sum"], seen["codes"]) == (7, [3, -15])


def test_no_copy_holds_the_port_or_removes_the_frontends_files(seen):
    assert seen["closed"]
    assert seen["scratch"]


def test_a_variable_that_came_too_late_for_the_imports_gets_a_new_process(seen):
    assert seen["stale"] == [False, False, "early", "late"]
    assert seen["native"] == [False, False, None, "late"]
