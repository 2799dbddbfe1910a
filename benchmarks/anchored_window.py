"""Long outputs from `galley serve --anchored-window`, beside `vllm serve`, on one GPU.

    python -m benchmarks.anchored_window steady   # token 30,000 against token 2,000
    python -m benchmarks.anchored_window fixed    # tokens a second in a cache of fixed size

The model is a few layers of Llama 3 8B with random weights, so that 31,000 steps take under a
minute. Progress and cache use are read from each server's /metrics.
"""

import argparse
import contextlib
import json
import math
import random
import re
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import exclusive, machine, table
from tests import serving, shapes

PROMPT, BLOCK = 1024, 16
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
BLOCK_BYTES_A_LAYER = BLOCK * 8 * 128 * 2 * 2
POLL_SECONDS = 0.05


def held(window):
    """The most blocks that a request holds, with one step in flight and one scheduled."""
    return math.ceil(PROMPT / BLOCK) + math.ceil((window + 2) / BLOCK) + 1


@dataclass(frozen=True)
class Sample:
    seconds: float
    tokens: float
    cache_share: float
    running: float
    finished: float
    preemptions: float


class Load:
    """Requests that run until this context ends."""

    def __init__(self, server, count, tokens, prompt=PROMPT):
        self.server, self.count = server, count
        self._sockets = contextlib.ExitStack()
        # New prompts for each load, or vLLM's prefix cache would know them.
        draw = random.Random(f"{count} {tokens} {prompt}")
        body = {"model": server.model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        prompts = [draw.choices(range(300, 4000), k=prompt) for _ in range(count)]
        self._bodies = [json.dumps(body | {"prompt": ids}).encode() for ids in prompts]

    def __enter__(self):
        self._before = Sample(0, 0, 0, 0, 0, 0)
        self._before = self.sample()
        self._replies = [self._send(body) for body in self._bodies]
        return self

    def __exit__(self, *error):
        self._sockets.close()  # both servers abort a request whose client has left

    def _send(self, body):
        address = ("127.0.0.1", self.server.port)
        connection = self._sockets.enter_context(socket.create_connection(address))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        connection.setblocking(False)
        return connection

    def sample(self):
        """What has happened since the load began."""
        text, before = self.server.http.get("/metrics").text, self._before

        def read(name, label=""):
            found = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", text, re.MULTILINE)
            return sum(map(float, found))

        return Sample(
            time.perf_counter() - before.seconds,
            read("generation_tokens_total") - before.tokens,
            read("kv_cache_usage_perc"),
            read("num_requests_running"),
            read("request_success_total", '"length"') - before.finished,
            read("num_preemptions_total") - before.preemptions,
        )

    def until(self, reached):
        while not reached(now := self.sample()):
            for connection in self._replies:
                with contextlib.suppress(BlockingIOError):
                    reply = connection.recv(1000, socket.MSG_PEEK)
                    if not reply.startswith(b"HTTP/1.1 200"):
                        raise RuntimeError(f"A request failed: {reply!r}")
            time.sleep(POLL_SECONDS)
        return now

    def finish(self):
        self.until(lambda now: now.finished == self.count)

    def at(self, token):
        return self.until(lambda now: now.tokens >= token * self.count)

    def around(self, token, span, blocks):
        """Milliseconds a step over `span` tokens, and blocks a request halfway through."""
        self.at(token - span)
        with exclusive():
            first, middle, last = (self.at(token + offset) for offset in (-span / 2, 0, span / 2))
        steps = (last.tokens - first.tokens) / self.count
        if last.running != self.count or last.preemptions or steps < span / 2:
            raise RuntimeError(f"The batch did not run whole around token {token}: {first} {last}")
        milliseconds = 1000 * (last.seconds - first.seconds) / steps
        return milliseconds, middle.cache_share * (blocks - 1) / self.count


@contextlib.contextmanager
def started(args, blocks, batches):
    """A server for each window in `batches`, started side by side. None is `vllm serve`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = shapes.write("llama", Path(folder), **LLAMA_3_8B, num_hidden_layers=args.layers)
        servers = {}
        for window, batch in batches.items():
            cache_gb = (blocks[window] + 0.5) * BLOCK_BYTES_A_LAYER * args.layers / 1e9
            flags = ["--load-format", "dummy", "--max-model-len", PROMPT + args.tokens]
            flags += ["--block-size", BLOCK, *shapes.gpu_flags(batch=batch, cache_gb=cache_gb)]
            start = serving.serve if window else serving.stock
            flags += ["--anchored-window", window] if window else []
            log = args.logs and args.logs / f"{args.figure}-{window or 'vllm'}.log"
            servers[window] = stack.enter_context(start(model, *flags, wait=False, log=log))
        for window, server in servers.items():
            server.wait_ready()
            with Load(server, batches[window], tokens=32) as load:
                load.finish()
        yield servers


def name(window):
    return f"Galley, W = {window:,}" if window else "vllm serve"


def steady(args):
    """Each request's cost late in a long output, against its cost early on."""
    span, most = args.span, max(args.batches)
    early, late = 2 * span, args.tokens - span
    whole = math.ceil((PROMPT + args.tokens) / BLOCK) + 1
    blocks = {window: max(most * held(window), whole) + 1 for window in args.windows}
    batches = dict.fromkeys(args.windows, most)
    if args.vllm_batch:
        blocks[None], batches[None] = args.vllm_batch * whole + 1, args.vllm_batch

    with started(args, blocks, batches) as servers:
        for window, server in servers.items():
            for batch in args.batches if window else [args.vllm_batch]:
                if window:
                    with Load(server, batch, args.tokens) as load:
                        marks = [load.around(mark, span, blocks[window]) for mark in (early, late)]
                        load.finish()
                else:
                    # Full attention cannot tell prompt from output, so a prompt saves the wait.
                    marks = []
                    for mark in (early, late):
                        with Load(server, batch, 2 * span, PROMPT + mark - span) as load:
                            marks.append(load.around(span, span, blocks[window]))
                            load.finish()
                (early_ms, early_blocks), (late_ms, late_blocks) = marks
                yield {
                    "server": name(window),
                    "batch": batch,
                    f"ms at {early:,}": early_ms,
                    f"ms at {late:,}": late_ms,
                    "time ratio": f"{late_ms / early_ms:.3f}",
                    f"blocks at {early:,}": early_blocks,
                    f"blocks at {late:,}": late_blocks,
                    "block ratio": f"{late_blocks / early_blocks:.3f}",
                }


def fixed(args):
    """The same requests in the same cache, timed until the first of them is complete.

    Full attention would need many times as long for the rest. The part that is timed is its
    fastest: the short sequences, of which the cache holds the most, are all in it.
    """
    blocks = args.cache_tokens // BLOCK
    batches = {window: (blocks - 1) // held(window) for window in args.windows}
    requests = max(batches.values())
    batches = {None: requests} | batches

    with started(args, dict.fromkeys(batches, blocks), batches) as servers:
        rates = {}
        for window, server in servers.items():
            with exclusive(), Load(server, requests, args.tokens) as load:
                end = load.until(lambda now: now.finished)
            rates[window] = end.tokens / end.seconds
            yield {
                "server": name(window),
                "requests": requests,
                "--max-num-seqs": batches[window],
                "tokens": end.tokens,
                "seconds": end.seconds,
                "preemptions": int(end.preemptions),
                "tokens a second": rates[window],
                "ratio": rates[window] / rates[None],
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=("steady", "fixed"))
    parser.add_argument("--windows", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--tokens", type=int, default=31_000, help="the length of each output")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128], help="for steady")
    parser.add_argument("--vllm-batch", type=int, default=8, help="for steady; 0 leaves vLLM out")
    parser.add_argument("--span", type=int, default=1000, help="for steady: tokens timed")
    parser.add_argument("--cache-tokens", type=int, default=67_600, help="for fixed")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    args = parser.parse_args()

    rows = []
    for row in {"steady": steady, "fixed": fixed}[args.figure](args):
        print(json.dumps(row), flush=True)
        rows.append(row)
    print(f"\n{machine()}; {args.layers} layers of Llama 3 8B, random weights, bfloat16\n")
    print(table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
