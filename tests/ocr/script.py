"""Gives the scripted engine an answer for each page and try."""

import asyncio
import re
import time

from support.ocr.pages import pdf
from tests.documents.files import card

KEY = "test-key"
LIMITS = {"document_bytes": 100_000, "body_bytes": 200_000, "document_pages": 30}
LOOP = "and again " * 200
STALL = object()


def region(label, content="", box=(100, 100, 900, 300)):
    return f"<|ref|>{label}<|/ref|><|det|>[{list(box)}]<|/det|>\n{content}\n\n"


def document(count):
    return pdf([card(f"Page {index}") for index in range(count)])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Script:
    def __init__(self, server):
        self.server = server
        self.answers = {}  # By page, or by (page, "retry"). Others get a line that names the page.
        self.waits = {}  # A page is not answered until that other page has been asked for.
        self.is_checked = False  # Most answers have nothing to do with the PDF's own text.
        self.asked = []
        self.params = {}
        self.most_at_once = 0
        self._play = server.core._play

    def tokens(self, text):
        return len(self.server.tokenizer.encode(text, add_special_tokens=False))

    async def play(self, request):
        found = re.match(r"chatcmpl-[0-9a-f]{32}-(\d+)(-retry)?-", request.request_id)
        page = int(found[1]) if found else None
        key = (page, "retry") if found and found[2] else page
        self.asked.append(key)
        self.params[key] = request.sampling_params
        self.prompt_tokens = len(request.prompt_token_ids)
        self.most_at_once = max(self.most_at_once, len(self.server.core.running))
        answer = self.answers.get(key, self.answers.get(page, region("text", f"Page {page}")))
        while answer is STALL or self.waits.get(key, key) not in self.asked:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.server.say(answer, group=50)
        await self._play(request)
