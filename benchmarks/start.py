"""From the command to the first token: `galley serve` beside `vllm serve` with its defaults.

    python -m benchmarks.start [MODEL | --ocr] [options] [-- FLAGS FOR EVERY SERVER]

Each server starts alone, first with empty compile caches and then with those that it left. The
weights and Python's files are already on disk and in the page cache. With --ocr the first request
is an A4 page, and without MODEL the weights are random and of DeepSeek-OCR's size.

On the CPU the warm servers then take turns at the same requests, which shows what the quick start
costs in tokens a second. On a GPU, benchmarks.ocr_throughput shows that.
"""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.constants import HF_HOME

from benchmarks.throughput import rates
from benchmarks.timing import exclusive, interval, spread, versus
from support import results, serving
from support.ocr import chat, checkpoint, pages

NAMES = {"galley": "Galley", "vllm": "`vllm serve`"}
# Every variable by which vLLM, torch, Triton, CUDA and FlashInfer find their caches.
CACHES = ("XDG_CACHE_HOME", "TMPDIR", "TRITON_HOME", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE")
OVERRIDES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# Without it, vLLM's DeepSeek-OCR does not start.
STOCK_OCR = {"TRITON_ALLOW_NON_CONSTEXPR_GLOBALS": "1"}
SAMPLING = {
    "greedy": {},
    "each server's default": {"temperature": None},
    "temperature 0.8, `top_p` 0.9": {"temperature": 0.8, "top_p": 0.9},
}


@dataclass
class Start:
    seconds: float
    cpu_seconds: float
    first_request: float
    second_request: float
    lines: int
    warnings: int


def launch(
    line: str, args: argparse.Namespace, caches: Path, log: Path
) -> contextlib.AbstractContextManager[serving.Server]:
    words = shlex.split(line)
    variables = dict(word.split("=", 1) for word in itertools.takewhile(lambda w: "=" in w, words))
    program, *flags = words[len(variables) :]
    env = dict.fromkeys(CACHES, str(caches)) | {"HF_HOME": HF_HOME, "GALLEY_VERBOSE": "0"}
    if program == "vllm" and args.ocr:
        env |= STOCK_OCR
    serve = serving.serve if program == "galley" else serving.stock
    return serve(args.model, *args.flags, *flags, env=env | variables, wait=False, log=log)


def first_token(server: serving.Server, content: Any) -> float:
    """The seconds that a request for one token takes, with the model's default sampling."""
    began = time.perf_counter()
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    reply = server.http.post("/v1/chat/completions", json=body)
    if reply.status_code != 200 or reply.json()["usage"]["completion_tokens"] != 1:
        raise RuntimeError(f"no token came: {reply.text}")
    return time.perf_counter() - began


def measure(server: serving.Server, began: float, prompts: list[Any]) -> Start:
    server.wait_ready(1800)
    log = server.log()
    first = first_token(server, prompts[0])
    seconds, cpu_seconds = time.perf_counter() - began, 0.0
    for process in (psutil.Process(server.process.pid), *server.descendants()):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu_seconds += sum(process.cpu_times()[:4])  # with the children that have ended
    lines = log.rstrip("\n").split("\n")
    warnings = sum(bool(re.search(r"WARNING|Warning|^\[?W\d{4}", line)) for line in lines)
    return Start(seconds, cpu_seconds, first, first_token(server, prompts[1]), len(lines), warnings)


def start_rows(starts: dict[tuple[str, str], list[Start]]) -> list[results.Row]:
    rows = []
    for (caches, line), own in sorted(starts.items(), key=lambda item: item[0][0]):
        pairs = zip(own, starts.get((caches, "vllm"), ()), strict=False)
        ratios = [ours.seconds / theirs.seconds for ours, theirs in pairs]
        row = {"caches": caches, "server": NAMES.get(line, line)}
        rows.append(
            row
            | {
                "to the first token, s": spread(each.seconds for each in own),
                "against stock": spread(ratios) if ratios else "",
                "CPU, s": statistics.median(each.cpu_seconds for each in own),
                "first request, s": statistics.median(each.first_request for each in own),
                "second request, s": statistics.median(each.second_request for each in own),
                "lines": max(each.lines for each in own),
                "warnings": max(each.warnings for each in own),
            }
        )
    return rows


def speed_row(
    servers: list[serving.Server], sampling: str, streams: int, args: argparse.Namespace
) -> results.Row:
    first = 1000 * list(SAMPLING).index(sampling)
    ours, theirs = rates(
        servers, streams, args.speed_rounds, args.tokens, SAMPLING[sampling], first
    )
    row = {"sampling": sampling, "streams": streams} | versus(ours, theirs)
    print(row, flush=True)
    return row | interval(ours, theirs)


def run(args: argparse.Namespace, scratch: Path, recorder: results.Recorder) -> None:
    prompts: list[Any] = ["Hello!", "Good morning!"]
    if args.ocr:
        args.model = args.model or checkpoint.write("deepseek-ocr", scratch / "deepseek-ocr")
        pictures = (chat.image(pages.picture(pages.prose(seed), dpi=150)) for seed in (0, 1))
        prompts = [[picture, chat.text(chat.TASK)] for picture in pictures]
    args.model = args.model or serving.SMOLLM
    lines = args.server or list(NAMES)
    with_speed = not args.ocr and len(lines) == 2 and args.speed_rounds > 0
    starts: dict[tuple[str, str], list[Start]] = {}
    kinds = ["cold"] if args.caches == "cold" else ["cold", "warm"]
    warm: list[serving.Server] = []
    with contextlib.ExitStack() as kept:
        order = itertools.product(range(args.rounds), kinds, enumerate(lines))
        for turn, caches, (number, line) in order:
            (folder := scratch / f"{turn}-{number}").mkdir(exist_ok=True)
            log = (args.logs or scratch) / f"{folder.name}-{caches}.log"
            with contextlib.ExitStack() as stack:
                began = time.perf_counter()
                server = stack.enter_context(launch(line, args, folder, log))
                starts.setdefault((caches, line), []).append(measure(server, began, prompts))
                print(caches, line, starts[caches, line][-1], flush=True)
                if with_speed and (turn, caches) == (args.rounds - 1, kinds[-1]):
                    warm.append(server)
                    kept.push(stack.pop_all())
            if line == lines[-1]:  # Starts are slow, so a run that is cut off keeps what it has.
                recorder.save("ocr" if args.ocr else "text", start_rows(starts))
        if with_speed:
            loads = itertools.product(SAMPLING, args.streams)
            recorder.save("speed", [speed_row(warm, *load, args) for load in loads])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: SmolLM2-135M, or with --ocr see above")
    parser.add_argument("--ocr", action="store_true", help="the model is DeepSeek-OCR")
    parser.add_argument(
        "--server", action="append", help="'[NAME=VALUE] galley FLAGS', or 'vllm' for stock"
    )
    parser.add_argument("--caches", choices=("both", "cold"), default="both")
    parser.add_argument("--rounds", type=int, default=1, help="of the starts")
    parser.add_argument("--speed-rounds", type=int, default=20, help="0 on a GPU")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--logs", type=Path, help="a folder to keep the servers' logs in")
    args, recorder = results.parse("start", parser, free=["ocr", "logs"], flags="every server")

    for name in OVERRIDES:
        os.environ.pop(name, None)
    # Otherwise the first server alone would read the libraries from the disk.
    imports = "import galley.server.engine.startup.start, vllm.v1.worker.gpu_worker"
    subprocess.run([sys.executable, "-c", imports], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as scratch, exclusive():
        run(args, Path(scratch), recorder)


if __name__ == "__main__":
    main()
