"""Peak memory outside the engine while /v1/ocr reads a short PDF, then a long one.

python -m benchmarks.ocr_memory [--model MODEL | --scripted] [--pages N N] [-- FLAGS]

With no --model it serves DeepSeek-OCR at full size with random weights, which needs a GPU.
--scripted needs none: it measures the same processes, with a script in the engine's place.
"""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.timing import exclusive
from support import results, shapes
from support.ocr import pages
from support.serving import GALLEY, Server, free_port, run

MIB = 1 << 20
SAMPLE_SECONDS = 0.05


def resident(server: Server) -> int:
    """Of the supervisor, the API processes and the page workers. Shared pages count in each."""
    total, waiting = 0, [psutil.Process(server.process.pid)]
    family = server.descendants()
    while waiting:
        process = waiting.pop()
        with contextlib.suppress(psutil.NoSuchProcess):
            if not process.name().startswith(("VLLM::Engine", "VLLM::Worker")):
                total += process.memory_info().rss
                waiting += [child for child in family if _parent(child) == process.pid]
    return total


def _parent(process: psutil.Process) -> int | None:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.ppid()
    return None


def measure(server: Server, count: int) -> dict[str, float]:
    document = pages.pdf([pages.prose(seed) for seed in range(count)])
    tokens = server.metric("vllm:generation_tokens_total")
    before = server.metric("galley_ocr_pages_total")
    with exclusive(), ThreadPoolExecutor(1) as pool:
        peak, start = resident(server), time.perf_counter()
        call = pool.submit(server.http.post, "/v1/ocr", files={"file": document}, timeout=None)
        for sample in itertools.takewhile(lambda _: not call.done(), itertools.count(1)):
            peak = max(peak, resident(server))
            if sample % 50 == 0:
                done = server.metric("galley_ocr_pages_total") - before
                print(f"  {done:.0f} of {count} pages: {peak / MIB:,.0f} MiB so far", flush=True)
            time.sleep(SAMPLE_SECONDS)
        seconds, response = time.perf_counter() - start, call.result()
    read = [p for p in response.json().get("pages", ()) if p["finish_reason"] != "error"]
    if len(read) != count:
        raise SystemExit(f"{len(read)} of {count} pages were read: {response.text[:2000]}")
    time.sleep(1)
    return {
        "pages": count,
        "peak MiB": peak / MIB,
        "afterwards MiB": resident(server) / MIB,
        "file MiB": len(document) / MIB,
        "reply MiB": len(response.content) / MIB,
        "tokens a page": (server.metric("vllm:generation_tokens_total") - tokens) / count,
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", help="an OCR model to serve instead")
    parser.add_argument("--scripted", action="store_true", help="run no engine")
    parser.add_argument("--pages", type=int, nargs=2, default=(300, 1000), metavar="N")
    parser.add_argument("--tokens", type=int, default=800, help="the most that a page may take")
    parser.add_argument("--log", type=Path, help="keep the server's output in this file")
    free = ["scripted", "log"]
    args, recorder = results.parse("ocr_memory", parser, free=free, flags="galley serve")
    flags = list(args.flags)

    command = (sys.executable, "-m", "benchmarks.ocr_scripted") if args.scripted else GALLEY
    with tempfile.TemporaryDirectory() as scratch:
        # Random weights loop and never stop, and a second try would double the work.
        settings = {"required": {"max_tokens": args.tokens}, "repetition": None}
        recipe = Path(scratch, "recipe.yaml")
        recipe.write_text(json.dumps(settings | {"ocr": {"retry": None}}))
        if args.model is None:
            args.model = shapes.write("deepseek-ocr", Path(scratch, "deepseek-ocr"))
            flags += ["--load-format", "dummy"]
        flags += ["--recipe", str(recipe), "--limit", f"document_pages={max(args.pages)}"]
        port = free_port()
        with run([*command, args.model, *flags, "--port", port], port, log=args.log) as server:
            idle = resident(server) / MIB
            print(f"{idle:,.0f} MiB before the first page", flush=True)
            rows = []
            for count in args.pages:
                rows.append(measure(server, count))
                print(*(f"{name} {value:.1f};" for name, value in rows[-1].items()), flush=True)

    recorder.save(
        "scripted" if args.scripted else "engine", [{"pages": 0, "peak MiB": idle}, *rows]
    )
    short, long = (row["peak MiB"] for row in rows)
    print(f"Long against short: {long / short:.2f} times; ", end="")
    print(f"of what they add to the idle server, {(long - idle) / (short - idle):.2f} times.")


if __name__ == "__main__":
    main()
