"""Tokens a second from `galley serve` and from `vllm serve`, with the same model and flags.

    python -m benchmarks.throughput [MODEL] [--streams N ...] [-- FLAGS FOR BOTH SERVERS]

Both servers stay up and take turns at the same streamed, greedy chat requests. The defaults
suit SmolLM2 on a CPU; on a GPU, try --streams 1 32 256 --tokens 256 --rounds 6.
"""

import argparse
import asyncio
import itertools
import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.timing import alternating, exclusive, settle, versus
from support import results
from support.serving import SMOLLM, Server, serve, stock

SMOLLM_FLAGS = ["--enforce-eager", "--dtype", "float32"]
QUESTION = "Tell a long story about a lighthouse keeper who finds a map in a bottle."
# Too long for any reply to finish.
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 200}


async def tokens_a_second(
    server: Server, prompts: list[str], length: int, extra: dict[str, Any]
) -> float:
    """From the first request to the last token. Chunks go unparsed, to keep the client cheap."""
    fields = {"model": server.model, "max_tokens": length, "ignore_eos": True, "temperature": 0}
    fields |= {"stream": True, "stream_options": {"include_usage": True}, **extra}

    async def stream(session: aiohttp.ClientSession, prompt: str) -> None:
        body = fields | {"messages": [{"role": "user", "content": prompt}]}
        async with session.post("/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            *_, last, _done = (await reply.read()).strip().rsplit(b"\n\n", 2)
        usage = json.loads(last.removeprefix(b"data: ")).get("usage")
        if not usage or usage["completion_tokens"] != length:
            raise RuntimeError(f"expected {length} tokens, but the stream ended with {last!r}")

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        began = time.perf_counter()
        await asyncio.gather(*(stream(http, prompt) for prompt in prompts))
        return len(prompts) * length / (time.perf_counter() - began)


def rates(
    servers: list[Server], streams: int, rounds: int, length: int, extra: dict, first: int = 0
) -> list[list[float]]:
    """Each server's tokens a second in each round. The prompts are numbered from `first`."""
    numbers = {server: itertools.count(first) for server in servers}

    def measure(server: Server) -> float:
        # A new start for each prompt keeps it out of the prefix cache.
        prompts = [f"{streams}.{next(numbers[server])}: {QUESTION}" for _ in range(streams)]
        settle()
        return uvloop.run(tokens_a_second(server, prompts, length, extra))

    alternating(servers, 1, measure)  # Warms up.
    with exclusive():
        return list(alternating(servers, rounds, measure).values())


def compare(servers: list[Server], streams: int, args: argparse.Namespace) -> dict[str, object]:
    extra = {"structured_outputs": {"json": SCHEMA}} if args.schema else {}
    return {"streams": streams} | versus(*rates(servers, streams, args.rounds, args.tokens, extra))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: SmolLM2-135M, eager, in float32")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=16, help="in each reply")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--schema", action="store_true", help="hold the replies to a JSON schema")
    parser.add_argument("--logs", type=Path, help="a folder to keep the servers' logs in")
    args, recorder = results.parse("throughput", parser, free=["logs"], flags="both servers")

    words = [args.model] if args.model else [SMOLLM, *SMOLLM_FLAGS]
    with ExitStack() as stack:
        servers = []
        for program in (serve, stock):
            log = args.logs and args.logs / f"{program.__name__}.log"
            servers.append(stack.enter_context(program(*words, *args.flags, wait=False, log=log)))
        for server in servers:
            server.wait_ready()
        rows = [compare(servers, streams, args) for streams in args.streams]
    recorder.save("schema" if args.schema else "plain", rows)


if __name__ == "__main__":
    main()
