"""Pages of known output, and a steady stream of them through a server."""

import asyncio
import base64
import itertools
import json
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pypdfium2

from benchmarks.lookup import recordings
from support import serving
from support.ocr import chat, pages, transcripts

# The recipe's resolution, and an office scanner's.
DPI, SCAN_DPI = 144, 200
# Connections that open in one instant would all be accepted by one of several API processes.
CONNECTION_GAP = 0.005


@dataclass
class Sample:
    pdf: bytes
    scan: bytes  # a PDF of one picture, with no text
    picture: dict
    text: str


@dataclass
class Request:
    route: str
    body: bytes
    script: int
    tokens: int


def samples(folder: Path) -> list[Sample]:
    """The finished pages in which the model left no table empty."""
    texts = {pdf: transcripts.grounded(text) for pdf, text in recordings.finished(folder).items()}
    return [_sample(pdf, text) for pdf, text in texts.items() if "<table></table>" not in text]


def _sample(path: Path, text: str) -> Sample:
    with pypdfium2.PdfDocument(path) as document:
        drawn, scanned = (document[0].render(scale=dpi / 72).to_pil() for dpi in (DPI, SCAN_DPI))
    scan = pages.saved(scanned.convert("L"), "PDF", resolution=SCAN_DPI)
    return Sample(path.read_bytes(), scan, chat.image(drawn.convert("RGB")), text)


def as_picture(sample: Sample, **fields: object) -> tuple[str, bytes]:
    messages = [{"role": "user", "content": [sample.picture, chat.text(chat.TASK)]}]
    body = {"messages": messages, "temperature": 0, "skip_special_tokens": False, **fields}
    return "/v1/chat/completions", json.dumps(body).encode()


def as_document(pdf: bytes, **fields: object) -> tuple[str, bytes]:
    url = f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"
    return "/v1/ocr", json.dumps({"document": {"document_url": url}, **fields}).encode()


class Load:
    def __init__(self, server: serving.Server, requests: list[Request]) -> None:
        self.server, self.requests = server, requests

    async def send(self, session: aiohttp.ClientSession, request: Request, name: str = "") -> None:
        name = name or f"{time.monotonic_ns()}-text{request.script}"
        headers = {"content-type": "application/json", "x-request-id": name}
        async with session.post(request.route, data=request.body, headers=headers) as response:
            reply = await response.json()
        if response.status != 200:
            raise RuntimeError(f"script {request.script} failed: {reply}")
        written = reply.get("usage", {}).get("completion_tokens")
        if "text" in name and written not in (None, request.tokens):
            raise RuntimeError(f"script {request.script} has {request.tokens} tokens: {written}")

    def session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=300)
        return aiohttp.ClientSession(self.server.url, connector=connector, timeout=timeout)

    async def alone(self, count: int) -> float:
        """Mean seconds for a page, one at a time."""
        seconds = []
        async with self.session() as session:
            await self.send(session, self.requests[0])  # A stream's end stops busy workers.
            for request in self.requests[:count]:
                began = time.perf_counter()
                await self.send(session, request)
                seconds.append(time.perf_counter() - began)
        return statistics.mean(seconds)

    async def stream(self, count: int, at_once: int, traced: bool = False) -> float:
        """Pages a second over `count` pages, after `at_once` others, with the stream still full."""
        waiting, ends = itertools.cycle(self.requests), asyncio.Queue()

        async def client(number: int) -> None:
            await asyncio.sleep(number * CONNECTION_GAP)
            for request in waiting:
                await self.send(session, request)
                ends.put_nowait(time.perf_counter())

        async with self.session() as session, asyncio.TaskGroup() as group:
            clients = [group.create_task(client(number)) for number in range(at_once)]
            began = [await ends.get() for _ in range(at_once)][-1]
            if traced:
                group.create_task(self.send(session, self.requests[0], "trace-on"))
            ended = [await ends.get() for _ in range(count)][-1]
            if traced:
                await self.send(session, self.requests[0], "trace-off")
            for task in clients:
                task.cancel()
        return count / (ended - began)
