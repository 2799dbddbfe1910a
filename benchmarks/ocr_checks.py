"""How often a wrong page goes unflagged, with and without the check against a PDF's own text.

python -m benchmarks.ocr_checks --cache DIR [--pdfs DIR] [--olmocr DIR] [--url URL]

The service runs in this process, and sends each picture to the chat route of a server with real
weights. Replies are kept in --cache by picture, so a second run needs no server. With --cached
nothing is sent: a page with no reply is left out, and a crop or a second try with none fails.

--pdfs is a folder of born-digital PDFs, whose first pages are held against Poppler's `pdftotext`.
--olmocr is olmOCR-Bench's `sample_data`; its own checks run, so `olmocr` must be importable.
"""

import argparse
import asyncio
import hashlib
import json
import os
import re
import subprocess
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from galley.server.core.errors import ApiError, invalid
from galley.server.core.images import from_pixels
from galley.server.core.limits import Limits
from galley.server.core.types import Pixels
from galley.server.documents import encoding
from galley.server.ocr.schema import OcrPage
from support import results
from support.ocr import replay, scoring

MAX_LOSS = 0.1
READINGS = {"the model alone": False, "checked": True}
UNANSWERED = "crops and second tries with no reply"
_NOT_SENT = ("model", "prediction")  # Drafts change no token.
_NUMBER = re.compile(r"[0-9]+(?:[-.,/:][0-9]+)*")
# Formulas, links' targets, the numbers of a list, and flags.
_NOT_THE_PAGES = re.compile(r"(?m)\$\$.*?\$\$|(?<=\])\([^()\s]*\)|^ *\d+[.)] ")


class Replies:
    """Stands for the gateway. A reply is kept under its picture and its sampling."""

    def __init__(self, folder: Path, http: httpx.AsyncClient | None) -> None:
        self._folder, self._http = folder, http
        kept = (json.loads(path.read_text()) for path in folder.rglob("*.json"))
        self._kept = {(each["picture_sha256"], each.get("sampling", "{}")): each for each in kept}
        self.crops = self.unanswered = 0

    async def read(self, body: dict[str, Any], name: str, picture: Pixels) -> Any:
        image = from_pixels(picture)
        url = encoding.for_chat(image, image.size, Limits().image_bytes)
        sent = {key: value for key, value in body.items() if key not in _NOT_SENT}
        sampling = json.dumps(dict(sorted(sent.items())))
        content = [{"type": "image_url", "image_url": {"url": url}}]
        sent["messages"] = [{"role": "user", "content": content}]
        key = (hashlib.sha256(url.encode()).hexdigest(), sampling)
        self.crops += "region" in name
        if key not in self._kept:
            if self._http is None:
                self.unanswered += not name.endswith("-0")
                raise invalid("No reply is kept.", code="not_kept")
            response = await self._http.post("/v1/chat/completions", json=sent)
            reply = response.raise_for_status().json()
            self._kept[key] = reply | {"picture_sha256": key[0], "sampling": sampling}
            file = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
            file.write_text(json.dumps(self._kept[key]))
        return self._kept[key]


class Score(NamedTuple):
    loss: float  # The share of the page's words that the reply lacks.
    foreign: float  # The share of the reply's words that the page lacks.
    changed: list[str]  # Numbers that the page lacks, if the reply also lacks one of the page's.
    flagged: bool

    @property
    def is_wrong(self) -> bool:
        return self.loss > MAX_LOSS or bool(self.changed)


def _normal(text: str) -> str:
    return re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", text).casefold())


def _lacking(wanted: str, found: str) -> float:
    """A long word that is only spaced or hyphenated differently is not lacking."""
    ours, theirs = (re.findall(r"[^\W\d_]+|\d+", text) for text in (wanted, found))
    joined = "".join(theirs)
    lacking = Counter(ours) - Counter(theirs)
    for word, count in Counter(ours).items():
        if word in lacking and len(word) > 3:
            lacking[word] = max(count - joined.count(word), 0)
    return lacking.total() / max(len(ours), 1)


def score(path: Path, page: OcrPage) -> Score:
    command = ["pdftotext", "-l", "1", "-layout", str(path), "-"]
    truth = _normal(subprocess.run(command, capture_output=True, check=True).stdout.decode())
    markdown = re.sub(r"!\[[^\]]*\]\([^)]*\)|<!--.*?-->", "", page.markdown)
    text, bare = (
        _normal(scoring.plain(each)) for each in (markdown, _NOT_THE_PAGES.sub("", markdown))
    )
    printed, written = set(_NUMBER.findall(truth)), set(_NUMBER.findall(text))
    # A number may go on in the next line.
    broken = re.findall(r"([0-9][-0-9]*-) *(?=\s)", truth)
    new = [
        number
        for number in sorted(set(_NUMBER.findall(bare)) - printed)
        if not any(number.startswith(start) and number[len(start) :] in printed for start in broken)
    ]
    changed = new if printed - written else []
    return Score(_lacking(truth, text), _lacking(bare, truth), changed, page.outcome != "stop")


async def read(
    replies: Replies, recipe: str, paths: list[Path], **options: Any
) -> dict[Path, OcrPage]:
    ocr, pages = replay.service(recipe, replies.read), {}
    replies.crops = replies.unanswered = 0

    async def one(path: Path) -> None:
        try:
            pages[path] = await replay.first_page(ocr, path, **options)
        except ApiError as error:
            if error.code != "not_kept":
                raise

    await asyncio.gather(*map(one, paths))
    return pages


async def against_poppler(replies: Replies, recipe: str, paths: list[Path]) -> list[dict[str, Any]]:
    scores, costs = {}, {}
    for name, is_checked in READINGS.items():
        pages = await read(replies, recipe, paths, check_text=is_checked)
        paths = sorted(pages)
        scores[name] = [score(path, pages[path]) for path in paths]
        costs[name] = {"crops": replies.crops, UNANSWERED: replies.unanswered}
    alone = scores["the model alone"]
    # Where Poppler has under half of what the model read, the file's own text is no truth.
    known = [at for at in range(len(paths)) if alone[at].foreign < 0.5]
    for at, path in enumerate(paths):
        print(path.name, *(each[at] for each in scores.values()), "" if at in known else "left out")
    rows = []
    for name, every in scores.items():
        wrong = [every[at] for at in known if every[at].is_wrong]
        right = [at for at in known if not every[at].is_wrong]
        rows.append(
            {
                "reading": name,
                "pages": len(known),
                "wrong": len(wrong),
                "wrong and not flagged": sum(not each.flagged for each in wrong),
                "right": len(right),
                "right but flagged": sum(every[at].flagged for at in right),
                "of those, right before the check": sum(
                    every[at].flagged and not alone[at].is_wrong for at in right
                ),
                **costs[name],
            }
        )
    return rows


def olmocr_tests(folder: Path) -> list[Any]:
    """Without the checks of formulas, which need a browser."""
    from olmocr.bench.tests import load_single_test

    lines = (
        line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().split("\n")
    )
    tests = (json.loads(line) for line in lines if line.strip())
    return [load_single_test(test) for test in tests if test["type"] != "math"]


async def olmocr_bench(replies: Replies, recipe: str, folder: Path) -> list[dict[str, Any]]:
    tests = olmocr_tests(folder)
    paths = sorted({folder / "pdfs" / test.pdf for test in tests})
    passed = {}
    for name, is_checked in READINGS.items():
        # It wants no headers and footers.
        margins = {"extract_header": True, "extract_footer": True}
        pages = await read(replies, recipe, paths, check_text=is_checked, **margins)
        paths = sorted(pages)
        texts = {str(path.relative_to(folder / "pdfs")): pages[path].markdown for path in paths}
        tests = [test for test in tests if test.pdf in texts]
        passed[name] = {at for at, test in enumerate(tests) if test.run(texts[test.pdf])[0]}
    alone, checked = passed.values()
    for at in sorted(alone ^ checked):
        print("gained" if at in checked else "lost", tests[at])
    counts = {f"passed, {name}": len(each) for name, each in passed.items()}
    changes = {"gained": len(checked - alone), "lost": len(alone - checked)}
    return [
        {
            "pages": len(paths),
            "checks": len(tests),
            **counts,
            **changes,
            UNANSWERED: replies.unanswered,
        }
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default=os.environ.get("GALLEY_API_KEY"))
    parser.add_argument("--recipe", default="granite-docling", help="the served model's")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--cached", action="store_true", help="send nothing to the server")
    parser.add_argument("--pdfs", type=Path)
    parser.add_argument("--olmocr", type=Path)
    args, recorder = results.parse(
        "ocr_checks", parser, free=["url", "api_key", "cache", "pdfs", "olmocr"]
    )

    args.cache.mkdir(parents=True, exist_ok=True)
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    async with httpx.AsyncClient(base_url=args.url, headers=headers, timeout=None) as http:
        replies = Replies(args.cache, None if args.cached else http)
        if args.pdfs:
            recorder.save(
                "pdfs",
                await against_poppler(replies, args.recipe, sorted(args.pdfs.rglob("*.pdf"))),
            )
        if args.olmocr:
            recorder.save("olmocr", await olmocr_bench(replies, args.recipe, args.olmocr))


if __name__ == "__main__":
    asyncio.run(main())
