"""Several models in one `galley serve`, beside a `vllm serve` for each.

    python -m benchmarks.several [--only start|front]

`start` takes the README's three models from the command until all are ready. `front` is
benchmarks.frontend with a second model beside the first, so that each request passes the front.
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import frontend
from benchmarks.lookup.recordings import GRANITE
from benchmarks.timing import alternating, exclusive, settle, versus
from support import results
from support.serving import MINILM, SMOLLM, serve, stock

MODELS = (GRANITE, MINILM, SMOLLM)
MEASURES = ("seconds until all are ready", "MiB of all processes")


def start(program: str) -> tuple[float, float]:
    """Memory is the proportional set size, which counts a shared page once."""
    settle()
    began = time.perf_counter()
    with ExitStack() as stack:
        if program == "galley":
            starting = [serve(*MODELS, wait=False)]
        else:  # By default each would compile for minutes.
            starting = [stock(model, "--enforce-eager", wait=False) for model in MODELS]
        servers = [stack.enter_context(each) for each in starting]
        for server in servers:
            server.wait_ready()
        seconds = time.perf_counter() - began
        processes = [psutil.Process(server.process.pid) for server in servers]
        processes += [process for server in servers for process in server.descendants()]
        return seconds, sum(process.memory_full_info().pss for process in processes) / 2**20


def start_rows(args: argparse.Namespace) -> list[results.Row]:
    with exclusive():
        ours, theirs = alternating(("galley", "vllm"), args.starts, start).values()
    return [
        {"three models": name} | versus([run[at] for run in ours], [run[at] for run in theirs])
        for at, name in enumerate(MEASURES)
    ]


def front_rows(args: argparse.Namespace) -> list[results.Row]:
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "models.yaml")
        idle = {"model": SMOLLM, "served-model-name": "idle"}
        config.write_text(json.dumps({"models": [SMOLLM, idle]}))
        servers = [
            stack.enter_context(serve("--config", config, *frontend.FLAGS, wait=False)),
            stack.enter_context(stock(SMOLLM, *frontend.FLAGS, wait=False)),
        ]
        for server in servers:
            server.wait_ready()
        return [
            {"API processes": name} | frontend.compare(servers, load, args.rounds)
            for loads in frontend.LOADS.values()
            for name, load in loads.items()
        ]


PARTS = {"start": start_rows, "front": front_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--starts", type=int, default=2, help="of each server")
    parser.add_argument("--rounds", type=int, default=8, help="of each load")
    args, recorder = results.parse("several", parser, free=["only"])
    for part in args.only:
        recorder.save(part, PARTS[part](args))


if __name__ == "__main__":
    main()
