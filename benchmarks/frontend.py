"""What the API process costs, in `galley serve` and in `vllm serve`.

    python -m benchmarks.frontend [--only requests|streams]

Both run the real engine on SmolLM2's tokenizer, template and recipe, with random weights and one
narrow layer, so that the engine is quick. They stay up and take turns at the same requests.
"""

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import aiohttp
import psutil
import uvloop

from benchmarks.timing import alternating, exclusive, versus
from galley.server.http import acceptor
from support import results
from support.serving import SMOLLM, Server, serve, stock

NARROW = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1}
FLAGS = ["--load-format", "dummy", "--hf-overrides", json.dumps(NARROW), "--dtype", "float32"]
FLAGS += ["--enforce-eager", "--max-model-len", "1024", "--disable-uvicorn-access-log"]
CHAT = "/v1/chat/completions"

# Sends its requests, and returns how many tokens or requests to divide by.
Load = Callable[[aiohttp.ClientSession], Awaitable[int]]


def request(number: int, **fields: object) -> dict[str, object]:
    messages = [{"role": "user", "content": f"Question {number}: why is the sky blue?"}]
    return {"model": SMOLLM, "messages": messages, "temperature": 0, "ignore_eos": True} | fields


def streams(count: int, tokens: int) -> Load:
    """Counts tokens, not chunks: a server that falls behind sends several tokens in a chunk."""

    async def one(http: aiohttp.ClientSession, number: int) -> None:
        async with http.post(CHAT, json=request(number, max_tokens=tokens, stream=True)) as reply:
            reply.raise_for_status()
            text = await reply.read()
        if b'"finish_reason":"length"' not in text:
            raise RuntimeError(f"a stream ended early: {text[-300:]!r}")

    async def load(http: aiohttp.ClientSession) -> int:
        await asyncio.gather(*(one(http, number) for number in range(count)))
        return count * tokens

    return load


def small_requests(clients: int, count: int) -> Load:
    async def client(http: aiohttp.ClientSession, first: int) -> None:
        for number in range(first, count, clients):
            async with http.post(CHAT, json=request(number, max_tokens=1)) as reply:
                reply.raise_for_status()
                await reply.read()

    async def load(http: aiohttp.ClientSession) -> int:
        await asyncio.gather(*(client(http, first) for first in range(clients)))
        return count

    return load


def api_processes(server: Server) -> set[psutil.Process]:
    """Galley's supervisor and acceptor count too, and so do the servers behind its front."""
    marks = {acceptor.__file__, "--uds"}
    others = (child for child in server.descendants() if marks.intersection(child.cmdline()))
    return {server.frontend(), psutil.Process(server.process.pid), *others}


async def cpu_microseconds(server: Server, load: Load) -> float:
    """User and system time of all threads, for each unit of work."""
    processes = api_processes(server)

    def seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        before = seconds()
        units = await load(http)
        return (seconds() - before) / units * 1e6


def compare(servers: list[Server], load: Load, rounds: int) -> dict[str, object]:
    def measure(server: Server) -> float:
        return uvloop.run(cpu_microseconds(server, load))

    alternating(servers, 1, measure)  # Warms up.
    with exclusive():
        return versus(*alternating(servers, rounds, measure).values())


def resident_mib(server: Server) -> float:
    return sum(process.memory_info().rss for process in api_processes(server)) / 2**20


LOADS = {
    "requests": {
        "µs a small request, 1 client": small_requests(1, 200),
        "µs a small request, 16 clients": small_requests(16, 400),
        "µs a small request, 128 clients": small_requests(128, 1024),
    },
    "streams": {
        "µs a token, 1 stream": streams(1, 900),
        "µs a token, 64 streams": streams(64, 256),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=20)
    args, recorder = results.parse("frontend", parser, free=["only"])
    with ExitStack() as stack:
        servers = [stack.enter_context(run(SMOLLM, *FLAGS, wait=False)) for run in (serve, stock)]
        for server in servers:
            server.wait_ready()
        for part in args.only:
            rows = [
                {"API process": name} | compare(servers, load, args.rounds)
                for name, load in LOADS[part].items()
            ]
            recorder.save(part, rows)
        if set(args.only) == set(LOADS):
            sizes = ([resident_mib(server)] for server in servers)
            recorder.save("memory", [{"API process": "resident MiB"} | versus(*sizes)])


if __name__ == "__main__":
    main()
