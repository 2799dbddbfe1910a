"""Embeddings a second beside `vllm serve`, and agreement with sentence-transformers.

    python -m benchmarks.embeddings [speed] [agreement] [-- FLAGS FOR THE SERVERS]

For speed, both servers stay up and take turns at the same requests. On a GPU that part is saved as
`gpu`, and each client sends 5 times as many. Agreement needs `pip install sentence-transformers`.
"""

import argparse
import asyncio
import itertools
import random
import time
from contextlib import ExitStack

import aiohttp
import numpy as np
import torch
import uvloop

from benchmarks.timing import alternating, exclusive, settle, versus
from support import results
from support.passages import ANSWERS, PASSAGES
from support.serving import MARCO, MINILM, Server, serve, stock

# Galley would choose float32 on most CPUs, and vLLM a slower 16-bit type.
CPU_FLAGS = ["--enforce-eager", "--dtype", "float32"]
GPU_REPEATS = 5
# Clients, requests from each, texts in a request, and words in a text.
LOADS = [(1, 32, 1, 8), (16, 6, 1, 8), (1, 1, 256, 8), (2, 1, 16, 100)]
WORDS = " ".join(ANSWERS.values()).split()


async def embeddings_a_second(server: Server, clients: list[list[list[str]]]) -> float:
    async def client(http: aiohttp.ClientSession, requests: list[list[str]]) -> None:
        for texts in requests:
            body = {"input": texts, "encoding_format": "base64"}
            async with http.post("/v1/embeddings", json=body, raise_for_status=True) as reply:
                if (await reply.read()).count(b'"index"') != len(texts):
                    raise RuntimeError("a reply lacks a vector")

    async with aiohttp.ClientSession(server.url) as http:
        began = time.perf_counter()
        await asyncio.gather(*(client(http, requests) for requests in clients))
        return sum(map(len, itertools.chain(*clients))) / (time.perf_counter() - began)


def speed(servers: list[Server], load: tuple[int, int, int, int], rounds: int) -> results.Row:
    clients, requests, texts, words = load
    requests *= GPU_REPEATS if torch.cuda.is_available() else 1
    chance = random.Random(0)
    work = [
        [[" ".join(chance.choices(WORDS, k=words)) for _ in range(texts)] for _ in range(requests)]
        for _ in range(clients)
    ]

    def measure(server: Server) -> float:
        settle()
        return uvloop.run(embeddings_a_second(server, work))

    alternating(servers, 1, measure)  # Warms up.
    row = {"clients": clients, "texts a request": texts, "words a text": words}
    return row | versus(*alternating(servers, rounds, measure).values())


def agreement(embedder: Server, reranker: Server) -> list[results.Row]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    # The last is longer than either context. sentence-transformers cuts it.
    texts, cut = [*PASSAGES, *ANSWERS, " ".join(PASSAGES * 3)], {"truncate_prompt_tokens": -1}
    reply = embedder.client.embeddings.create(model=MINILM, input=texts, extra_body=cut)
    ours = np.array([row.embedding for row in reply.data])
    theirs = SentenceTransformer(MINILM).encode(texts)
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosine = ((ours * theirs).sum(1) / norms).min()

    peer, same, gap = CrossEncoder(MARCO), 0, 0.0
    for question in ANSWERS:
        body = {"query": question, "documents": texts} | cut
        ranked = reranker.http.post("/v1/rerank", json=body).json()["results"]
        scores = peer.predict([(question, text) for text in texts])
        same += [row["index"] for row in ranked] == np.argsort(-scores, kind="stable").tolist()
        gap = max(gap, *(abs(row["relevance_score"] - scores[row["index"]]) for row in ranked))
    rows = [
        (MINILM, f"lowest cosine of {len(texts)} texts", f"{cosine:.6f}"),
        (
            MARCO,
            f"questions with {len(texts)} texts in the same order",
            f"{same} of {len(ANSWERS)}",
        ),
        (MARCO, "largest difference of a score", f"{gap:.6f}"),
    ]
    return [dict(zip(("model", "measure", "result"), row, strict=True)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "agreement"])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--model", default=MINILM, help="for the speed")
    args, recorder = results.parse("embeddings", parser, free=["parts"], flags="the servers")

    on_gpu = torch.cuda.is_available()
    flags = [*(["--gpu-memory-utilization", "0.05"] if on_gpu else CPU_FLAGS), *args.flags]
    wanted = {"galley": (serve, args.model), "speed": (stock, args.model)}
    wanted["agreement"] = (serve, MARCO)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(program(model, *flags, wait=False))
            for name, (program, model) in wanted.items()
            if name in ("galley", *args.parts)
        }
        for server in servers.values():
            server.wait_ready()
        if "agreement" in args.parts:
            recorder.save("agreement", agreement(servers["galley"], servers["agreement"]))
            servers["agreement"].stop()
        if "speed" in args.parts:
            with exclusive():
                pair = [servers["galley"], servers["speed"]]
                rows = [speed(pair, load, args.rounds) for load in LOADS]
            recorder.save("gpu" if on_gpu else "speed", rows)


if __name__ == "__main__":
    main()
