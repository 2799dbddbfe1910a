"""Tokens a second of a served GLM-5.3-Flash shape with `--kernels on` and `off`, on Hopper.

    python -m benchmarks.keypool_serving [--mtp K]

The weights are random and the model is narrow, so the indexer's share of a step is far larger
than in the published model.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.timing import exclusive, machine, table
from tests.keypool import checkpoint
from tests.serving import Server, serve

# Three linear-attention layers to each sparse one, as transformers' config has by default.
LAYERS = (*["linear_attention"] * 3, "full_attention") * 2
BATCH, CONTEXT, TOKENS, ROUNDS = 16, 32_000, 160, 3


def complete(server: Server, requests: int, tokens: int, *, cached: bool) -> float:
    """Seconds for so many completions of one prompt, which may be in the cache."""
    body = {
        "model": server.model,
        "prompt": random.Random(0).choices(range(300, 4000), k=CONTEXT),
        "max_tokens": tokens,
        "n": requests,
        "temperature": 1,
        "ignore_eos": True,
        "cache_salt": "shared" if cached else os.urandom(8).hex(),
    }
    start = time.perf_counter()
    reply = server.http.post("/v1/completions", json=body).raise_for_status()
    assert reply.json()["usage"]["completion_tokens"] == requests * tokens
    return time.perf_counter() - start


def rates(server: Server) -> dict[str, float]:
    found = {f"prefill of {CONTEXT:,}": CONTEXT / complete(server, 1, 1, cached=False)}
    for requests in (1, BATCH):
        short, long = (complete(server, requests, n, cached=True) for n in (8, 8 + TOKENS))
        found[f"decode, {requests} at {CONTEXT:,}"] = requests * TOKENS / (long - short)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mtp", type=int, default=0, help="draft tokens; none is accepted")
    drafts = parser.parse_args().mtp
    graphs = {"cudagraph_capture_sizes": [n * (drafts + 1) for n in (1, 4, BATCH)]}
    flags = ["--language-model-only", "--max-model-len", "32768", "--max-num-seqs", str(BATCH)]
    flags += ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "3000000000"]
    flags += ["--max-num-batched-tokens", "8192", "--enable-prefix-caching"]
    flags += ["--compilation-config", json.dumps(graphs), "--mtp", str(drafts or "off")]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = checkpoint.write(Path(folder, "model"), mtp=drafts > 0, layers=LAYERS)
        logs = Path(os.environ.get("SERVER_LOGS", folder))
        servers = [
            stack.enter_context(
                serve(model, *flags, "--kernels", mode, wait=False, log=logs / f"{mode}.log")
            )
            for mode in ("off", "on")
        ]
        for server in servers:
            server.wait_ready()
            complete(server, 1, 1, cached=False)
            for requests in (1, BATCH):
                complete(server, requests, 8, cached=True)
        with exclusive():
            rounds = [[rates(server) for server in servers] for _ in range(ROUNDS)]

    rows = []
    for load in rounds[0][0]:
        off, on = ([pair[side][load] for pair in rounds] for side in (0, 1))
        spans = [f"{statistics.median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in (off, on)]
        rows.append([load, *spans, f"{statistics.median(on) / statistics.median(off):.2f}x"])
    print(f"{machine()}; tokens a second, median and range of {ROUNDS} alternating rounds")
    print(table(["load", "`--kernels off`", "`--kernels on`", "ratio"], rows))


if __name__ == "__main__":
    main()
