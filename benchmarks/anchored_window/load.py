"""Requests that keep a server generating, and their progress as its /metrics tells it."""

import contextlib
import json
import random
import re
import socket
import time
from dataclasses import dataclass

PROMPT = 1024
POLL_SECONDS = 0.05
# A prompt's first two tokens spell its head start in this base.
BASE = 1000


def head_start(prompt):
    return prompt[0] * BASE + prompt[1] if len(prompt) == PROMPT else 0


@dataclass(frozen=True)
class Sample:
    seconds: float
    tokens: float
    running: float
    waiting: float
    cache_share: float


class Load:
    """A request for each of `starts`, which is how many tokens it has generated already."""

    def __init__(self, server, starts, max_tokens):
        self.server, self._sockets, self._tokens_before = server, contextlib.ExitStack(), 0
        draw = random.Random(str(starts))
        body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        prompts = [[*divmod(n, BASE), *draw.choices(range(4000), k=PROMPT - 2)] for n in starts]
        self._bodies = [json.dumps(body | {"model": server.model, "prompt": p}) for p in prompts]

    def __enter__(self):
        self._tokens_before = self.sample().tokens
        self._replies = [self._send(body.encode()) for body in self._bodies]
        return self

    def __exit__(self, *error):
        self._sockets.close()  # both servers abort a request whose client has left
        tokens = None
        while not any(error) and tokens != (tokens := self.sample().tokens):
            time.sleep(3 * POLL_SECONDS)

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
        text = self.server.http.get("/metrics").text

        def read(name):
            return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))

        return Sample(
            time.perf_counter(),
            read("generation_tokens_total") - self._tokens_before,
            read("num_requests_running"),
            read("num_requests_waiting"),
            read("kv_cache_usage_perc"),
        )

    def until(self, reached):
        while not reached(now := self.sample()):
            for connection in self._replies:
                with contextlib.suppress(BlockingIOError):
                    raise RuntimeError(f"A request ended too soon: {connection.recv(1000)!r}")
            time.sleep(POLL_SECONDS)
        return now

    def after(self, sample, steps):
        return self.until(lambda now: now.tokens >= sample.tokens + steps * sample.running)

    def settled(self):
        """Wait until the server has admitted all that it is going to."""
        last = self.until(lambda now: now.tokens and now.running + now.waiting == len(self._bodies))
        while (now := self.after(last, steps=10)).running != last.running:
            last = now
        return now
