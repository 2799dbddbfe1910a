"""Chat with look-up drafts against `--drafts off`: text with no match, and a file with an edit.

python -m benchmarks.drafts
"""

import argparse
import functools
import time
from contextlib import ExitStack

from benchmarks.timing import alternating, exclusive, settle, versus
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


def loads() -> dict[str, list[dict]]:
    def ask(temperature: float) -> list[dict]:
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
        "questions, greedy": ask(0),
        "questions, temperature 0.8": ask(0.8),
        "questions, with an unrelated `prediction`": [
            body | {"prediction": predict(FILE)} for body in ask(0.8)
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


def chat(servers: dict[str, Server], rounds: int) -> list[results.Row]:
    texts: dict[str, list[str]] = {}

    def tokens_a_second(bodies: list[dict], arm: str) -> float:
        settle()
        began = time.perf_counter()
        post = functools.partial(servers[arm].http.post, "/v1/chat/completions")
        replies = [post(json=body).raise_for_status().json() for body in bodies]
        seconds = time.perf_counter() - began
        texts[arm] = [reply["choices"][0]["message"]["content"] for reply in replies]
        return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds

    rows = []
    for name, bodies in loads().items():
        before = counts(servers["on"])
        with exclusive():
            found = alternating(servers, rounds, functools.partial(tokens_a_second, bodies))
        differing = sum(a != b for a, b in zip(*texts.values(), strict=True))
        row = {"tokens a second": name} | versus(found["on"], found["off"], OFF)
        row["tokens a step"] = tokens_a_step(servers["on"], before)
        rows.append(row | {"replies that differ": f"{differing} of {len(bodies)}"})
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=4)
    args, recorder = results.parse("drafts", parser, flags="both servers")
    with ExitStack() as stack:
        servers = {
            arm: stack.enter_context(serve(args.model, "--drafts", arm, *args.flags, wait=False))
            for arm in ("on", "off")
        }
        for server in servers.values():
            server.wait_ready()
        recorder.save("chat", chat(servers, args.rounds))


if __name__ == "__main__":
    main()
