"""Pages a second through `galley serve` and `vllm serve`, on one GPU in one run.

    python -m benchmarks.ocr_throughput PAGES TOKENIZER [options] [-- FLAGS FOR EVERY ENGINE]

PAGES is a folder of pages and granite-docling's replies, from benchmarks.ocr_corpus. TOKENIZER is
DeepSeek-V3's tokenizer.json. The weights are random and of DeepSeek-OCR's size, so every server is
forced through its logits to write that reply, in DeepSeek-OCR's format. Galley gets the files on
/v1/ocr; vLLM gets pictures that are already drawn.

`--part checks` shows what the checks and a wrong layer cost, beside servers that do not draft.
`--part launches` compares Galley's default with other ways to start its engine.
"""

import argparse
import asyncio
import contextlib
import json
import shlex
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from vllm.third_party import pynvml

from benchmarks import ocr_floors, ocr_load
from benchmarks.ocr_load import Load, Request, Sample, as_document, as_picture
from benchmarks.timing import alternating, exclusive, spread
from support import results, serving
from support.ocr import checkpoint, forced, transcripts

# What vLLM's guide to this model asks for, and encoder graphs that hold four A4 pages unpadded.
STOCK = (
    "vllm --no-enable-prefix-caching --mm-processor-cache-gb 0 --api-server-count 12 "
    "-cc.cudagraph_mm_encoder=true -cc.encoder_cudagraph_token_budgets=[2400]"
)
STOCK_ENV = {"TRITON_ALLOW_NON_CONSTEXPR_GLOBALS": "1"}
NGRAMS = {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 5}
NGRAMS |= {"num_speculative_tokens": 7}
NGRAMS |= {"num_speculative_tokens_per_batch_size": [[1, 32, 7], [33, 1024, 3]]}
DRAFTING = f"{STOCK} --speculative-config '{json.dumps(NGRAMS)}'"
SERVERS = {
    "galley": "galley",
    "off": "galley --drafts off",
    "compiled": "galley --optimization-level 2",
    "apart": "galley --distributed-executor-backend mp",
    "stock": STOCK,
    "ngrams": f"{DRAFTING} --max-cudagraph-capture-size 1024",
}
# The servers share the card, and divide this much of it between their caches.
CACHE_BYTES = 84 << 30
UNCHECKED = {"check_text": False}


class Arm(NamedTuple):
    label: str
    server: str
    request: Callable[[Sample], tuple[str, bytes]]
    alone: bool = False
    shift: int = 0  # The model writes the text of the page this many further on.


def pdf(sample: Sample) -> tuple[str, bytes]:
    return as_document(sample.pdf)


def scan(sample: Sample) -> tuple[str, bytes]:
    return as_document(sample.scan)


def unchecked(sample: Sample) -> tuple[str, bytes]:
    return as_document(sample.pdf, **UNCHECKED)


PAGES = {
    "pdf": Arm("born-digital PDFs", "galley", pdf, alone=True),
    "scan": Arm("scans with no text layer", "galley", scan),
    "ngrams": Arm("`vllm serve`, tuned, with its n-gram drafts", "ngrams", as_picture, alone=True),
}
CHECKS = {
    "pdf": PAGES["pdf"],
    "unchecked": Arm("PDFs, checks off", "galley", unchecked),
    "wrong": Arm("PDFs with another page's layer, checks off", "galley", unchecked, shift=1),
    "off": Arm("PDFs, checks off, `--drafts off`", "off", unchecked),
    "stock": Arm("`vllm serve`, tuned", "stock", as_picture, alone=True),
}
LAUNCHES = {
    "pdf": PAGES["pdf"],
    "pdf-compiled": Arm("PDFs, spawned and compiled", "compiled", pdf, alone=True),
    "pdf-apart": Arm("PDFs, the worker in its own process", "apart", pdf, alone=True),
    "scan": PAGES["scan"],
    "scan-compiled": Arm("scans, spawned and compiled", "compiled", scan),
    "scan-apart": Arm("scans, the worker in its own process", "apart", scan),
}
PARTS = {"pages": PAGES, "checks": CHECKS, "launches": LAUNCHES}
ARMS = PAGES | CHECKS | LAUNCHES


def start(
    name: str, model: Path, options: argparse.Namespace, env: dict[str, str], logs: Path
) -> contextlib.AbstractContextManager[serving.Server]:
    program, *own = shlex.split(SERVERS[name])
    cache = CACHE_BYTES // len({ARMS[arm].server for arm in options.arms})
    flags = ["--kv-cache-memory-bytes", str(cache), "--gpu-memory-utilization", "0.05"]
    flags += ["--max-num-seqs", str(options.at_once), *own, *options.flags]
    if name == "compiled":  # Galley then spawns its processes. The folder holds no library.
        env = env | {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}
        env["VLLM_CUDA_COMPATIBILITY_PATH"] = str(model)
    run, env = (serving.serve, env) if program == "galley" else (serving.stock, env | STOCK_ENV)
    return run(model, *flags, env=env, wait=False, log=logs / f"{name}.log")


def require_idle_gpu() -> None:
    for _ in range(400):
        if pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(0)).gpu < 5:
            return
        time.sleep(0.1)
    raise RuntimeError("another process is using the GPU, which would spoil the timing")


def prepare(
    options: argparse.Namespace, scratch: Path
) -> tuple[Path, dict[str, list[Request]], dict[str, str]]:
    """The model, each arm's requests, and the servers' environment."""
    model = checkpoint.write("deepseek-ocr", scratch / "deepseek-ocr")
    tokenizer = transcripts.ocr_tokenizer(options.tokenizer)
    tokenizer.save(str(model / "tokenizer.json"))
    samples = ocr_load.samples(options.folder)
    print(f"{len(samples)} pages", flush=True)
    scripts = [tokenizer.encode(each.text, add_special_tokens=False).ids for each in samples]
    requests = {name: [] for name in options.arms}
    for name, own in requests.items():
        for number, sample in enumerate(samples):
            script = (number + ARMS[name].shift) % len(samples)
            own.append(Request(*ARMS[name].request(sample), script, len(scripts[script]) + 1))
    return model, requests, forced.environment(scratch, scripts)


def drafted(server: serving.Server) -> tuple[float, float]:
    """The tokens written so far, and those of them that were drafts."""
    names = ("generation_tokens", "spec_decode_num_accepted_tokens")
    return tuple(server.metric(f"vllm:{name}_total") for name in names)


def compare(
    loads: dict[str, Load], options: argparse.Namespace
) -> dict[str, list[dict[str, float]]]:
    def measure(name: str) -> dict[str, float]:
        arm, load, figures = ARMS[name], loads[name], {}
        before = drafted(load.server)
        with exclusive():
            require_idle_gpu()
            if arm.alone:
                figures["one page alone, s"] = asyncio.run(load.alone(options.alone))
            figures["pages a second"] = asyncio.run(load.stream(options.pages, options.at_once))
        written, accepted = (b - a for a, b in zip(before, drafted(load.server), strict=True))
        figures["tokens a step"] = written / (written - accepted)
        preempted = load.server.metric("vllm:num_preemptions_total")
        print(name, figures, f"{preempted:.0f} preemptions so far", flush=True)
        return figures

    return alternating(loads, options.rounds, measure)


def table(runs: dict[str, list[dict[str, float]]]) -> list[results.Row]:
    """Ratios are to whichever stock server did best on that measure."""
    rows = {name: {"arm": ARMS[name].label} for name in runs}
    for column, best, ratio in (
        ("pages a second", max, "times the best stock"),
        ("one page alone, s", min, "of the best stock's"),
        ("tokens a step", max, None),
    ):
        own = {n: [run[column] for run in each] for n, each in runs.items() if column in each[0]}
        peers = [own[name] for name in own if SERVERS[ARMS[name].server].startswith("vllm")]
        for name, values in own.items():
            rows[name][column] = spread(values)
            if ratio and peers:
                peer = best(peers, key=statistics.median)
                rows[name][ratio] = spread(a / b for a, b in zip(values, peer, strict=True))
    return list(rows.values())


def where_time_goes(load: Load, options: argparse.Namespace, scratch: Path) -> list[results.Row]:
    asyncio.run(load.stream(options.at_once // 2, options.at_once, traced=True))
    trace = json.loads((scratch / "trace.json").read_text())
    print(*(f"{ms / trace['pages']:.3f} {name}" for name, ms in trace["kernels"]), sep="\n")
    tokens = statistics.mean(request.tokens for request in load.requests)
    return ocr_floors.beside(trace, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--part", choices=PARTS, default="pages")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="default: all of the part's")
    parser.add_argument("--pages", type=int, default=512)
    parser.add_argument("--at-once", type=int, default=256, help="pages in flight")
    parser.add_argument("--alone", type=int, default=8, help="pages to time one by one")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--rounds", type=int, default=2)
    free = ["folder", "tokenizer", "logs", "part"]
    options, recorder = results.parse("ocr_throughput", parser, free=free, flags="every engine")
    options.arms = options.arms or list(PARTS[options.part])

    pynvml.nvmlInit()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        scratch = Path(folder)
        model, requests, env = prepare(options, scratch)
        servers = {
            name: stack.enter_context(start(name, model, options, env, options.logs or scratch))
            for name in {ARMS[arm].server for arm in requests}
        }
        loads = {arm: Load(servers[ARMS[arm].server], own) for arm, own in requests.items()}

        def warm_up(load: Load) -> None:
            load.server.wait_ready()
            asyncio.run(load.stream(1, 24))

        with ThreadPoolExecutor(len(loads)) as pool:  # All are idle before any is timed.
            list(pool.map(warm_up, loads.values()))
        recorder.save(options.part, table(compare(loads, options)))
        if options.part == "pages" and "pdf" in loads:
            recorder.save("time", where_time_goes(loads["pdf"], options, scratch))
        for server in servers.values():
            server.process.terminate()


if __name__ == "__main__":
    main()
