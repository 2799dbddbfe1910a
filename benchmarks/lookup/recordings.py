"""Recorded replies to pages, and the drafter run over them with no model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from galley.kernels import lookup_draft as op
from galley.kernels.lookup_draft import reference
from galley.server.documents import jobs
from galley.server.documents.geometry import Box
from galley.server.ocr import references
from support.ocr import transcripts

GRANITE = "ibm-granite/granite-docling-258M"
DPI = 144


class Case(NamedTuple):
    output: np.ndarray
    reference: np.ndarray


class Page(NamedTuple):
    name: str
    finished: bool
    with_layer: Case
    as_scan: Case


def prepare(pdf: Path, output_format: str = "doctags") -> tuple[Image.Image, str, str]:
    """The first page, its reference, and the reference that it would have with no layer."""
    drawn = jobs.PageRef(pdf, 0, DPI, 10**8).draw(layer=True)
    area = Box(0, 0, *drawn.image.size)
    full, bare = (references.write(output_format, layer, area) for layer in (drawn.layer, None))
    return drawn.image, full, bare


def finished(folder: Path) -> dict[Path, str]:
    """The pages of `benchmarks.ocr_corpus` that the model finished, each with its reply."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        (choice,) = json.loads(path.read_text(encoding="utf-8"))["choices"]
        if choice["finish_reason"] == "stop":
            found[path.with_suffix(".pdf")] = choice["message"]["content"]
    return found


def load(pdfs: Path, replies: Path, deepseek: Path | None = None) -> list[Page]:
    """The first page of each PDF that has a reply: NAME.json, a chat reply with `token_ids`.

    Given DeepSeek-V3's tokenizer.json, the replies are rewritten in DeepSeek-OCR's format.
    """
    granite = Tokenizer.from_file(hf_hub_download(GRANITE, "tokenizer.json"))
    tokenizer = transcripts.ocr_tokenizer(deepseek) if deepseek else granite
    pages = []
    for pdf in sorted(pdfs.rglob("*.pdf")):
        if (path := replies / pdf.relative_to(pdfs).with_suffix(".json")).exists():
            (choice,) = json.loads(path.read_text())["choices"]
            output = choice["token_ids"]
            if deepseek:
                text = transcripts.grounded(granite.decode(output, skip_special_tokens=False))
                output = tokenizer.encode(text, add_special_tokens=False).ids
            _, *texts = prepare(pdf, "grounding" if deepseek else "doctags")
            encoded = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
            cases = (case(output, ids) for ids in encoded)
            pages.append(Page(pdf.stem, choice["finish_reason"] == "stop", *cases))
    return pages


def case(output: list[int], text: list[int]) -> Case:
    return Case(np.array(output, np.int32), np.array(text, np.int32))


def decode(case: Case, k: int, floor: int) -> tuple[int, int]:
    """The steps that the output takes, with the prefill's, and the tokens drafted in them."""
    state = np.zeros(op.STATE_WIDTH, np.int32)
    end, steps, drafted = 1, 1, 0
    while end < len(case.output):
        draft = reference.draft_one(case.output[:end], case.reference, state, k, floor).tokens
        right = [a == b for a, b in zip(draft, case.output[end:], strict=False)]
        end += [*right, False].index(False) + 1
        steps, drafted = steps + 1, drafted + len(draft)
    return steps, drafted


def trace(case: Case) -> Iterator[tuple[int, reference.Guess]]:
    """Each place in the output for which the drafter has a guess, given the true tokens before."""
    state, end = np.zeros(op.STATE_WIDTH, np.int32), 1
    while (start := end) < len(case.output):
        for guess in reference.guesses(case.output[:end], case.reference, state):
            yield end, guess
            end += 1
            if end == len(case.output) or guess.token != case.output[end - 1]:
                break
        end += end == start
