"""Chat with look-up drafts against `--drafts off`: text with no match, and a file with an edit.

python -m benchmarks.drafts
"""

import argparse
import itertools
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.timing import alternating, exclusive, interval, settle, versus
from support import results
from support.drafts import predict
from support.serving import SMOLLM, Server, serve

OFF = "`--drafts off`"
QUESTIONS = (
    "Tell me a story about a lighthouse keeper.",
    "Why is the sky blue?",
    "What should I see in Lisbon?",
    "Write a poem about autumn.",
)
FILE = '''import json
from pathlib import Path


def load_orders(folder):
    """Read every order in the folder, oldest first."""
    orders = []
    for path in sorted(Path(folder).glob("*.json")):
        with path.open(encoding="utf-8") as file:
            orders.append(json.load(file))
    return orders


def total_price(order, tax=0.2):
    """The price of all items, with tax."""
    net = sum(item["price"] * item["count"] for item in order["items"])
    return round(net * (1 + tax), 2)


def report(folder):
    for order in load_orders(folder):
        print(f"{order['customer']:<30} {total_price(order):>10.2f}")
'''
EDIT = "Rename the function load_orders to read_orders. Reply with the whole file."
# A model this small needs to be shown the edit. It writes the rest by itself.
OPENING = "```python\n" + FILE[: FILE.index("load_orders")] + "read_orders"


class Reply(NamedTuple):
    text: str
    tokens: int
    seconds: float


def loads() -> dict[str, list[dict]]:
    def questions(temperature: float) -> list[dict]:
        turns = ([{"role": "user", "content": question}] for question in QUESTIONS)
        fields = {"temperature": temperature, "seed": 1, "max_tokens": 64}
        return [{"messages": messages, **fields} for messages in turns]

    messages = [
        {"role": "user", "content": f"```python\n{FILE}```\n{EDIT}"},
        {"role": "assistant", "content": OPENING},
    ]
    edit = {"messages": messages, "temperature": 0, "max_tokens": 256, "stop": "```"}
    edit |= {"continue_final_message": True, "add_generation_prompt": False}
    return {
        "questions, greedy": questions(0),
        "questions, temperature 0.8": questions(0.8),
        "questions, with an unrelated `prediction`": [
            body | {"prediction": predict(FILE)} for body in questions(0.8)
        ],
        "a file with a small edit, and `prediction`": [edit | {"prediction": predict(FILE)}],
    }


def counts(server: Server) -> tuple[float, float]:
    """The tokens written so far, and the steps that wrote them."""
    tokens = server.metric("vllm:generation_tokens_total")
    return tokens, tokens - server.metric("vllm:spec_decode_num_accepted_tokens_total")


def tokens_a_step(server: Server, before: tuple[float, float]) -> float:
    tokens, steps = (now - then for now, then in zip(counts(server), before, strict=True))
    return tokens / steps


def ask(server: Server, body: dict) -> Reply:
    settle()
    began = time.perf_counter()
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    seconds, text = time.perf_counter() - began, reply["choices"][0]["message"]["content"]
    return Reply(text, reply["usage"]["completion_tokens"], seconds)


def rates(replies: list[Reply], size: int) -> list[float]:
    """Tokens a second in each round of `size` replies."""
    rounds = (replies[at : at + size] for at in range(0, len(replies), size))
    return [sum(r.tokens for r in own) / sum(r.seconds for r in own) for own in rounds]


def row(servers: dict[str, Server], bodies: list[dict], rounds: int) -> results.Row:
    """The servers take turns at each request, since a machine's speed drifts within seconds."""
    before = counts(servers["on"])
    turns = {arm: itertools.cycle(bodies) for arm in servers}
    with exclusive():
        on, off = alternating(
            servers, rounds * len(bodies), lambda arm: ask(servers[arm], next(turns[arm]))
        ).values()
    pair = rates(on, len(bodies)), rates(off, len(bodies))
    differing = sum(on[at].text != off[at].text for at in range(len(bodies)))
    return {
        **versus(*pair, OFF),
        **interval(*pair),
        "tokens a step": tokens_a_step(servers["on"], before),
        "replies that differ": f"{differing} of {len(bodies)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=9)
    args, recorder = results.parse("drafts", parser, flags="both servers")
    with ExitStack() as stack:
        servers = {
            arm: stack.enter_context(serve(args.model, "--drafts", arm, *args.flags, wait=False))
            for arm in ("on", "off")
        }
        for server in servers.values():
            server.wait_ready()
        rows = []
        for name, bodies in loads().items():
            rows.append({"tokens a second": name} | row(servers, bodies, args.rounds))
            print(rows[-1], flush=True)
        recorder.save("chat", rows)


if __name__ == "__main__":
    main()
