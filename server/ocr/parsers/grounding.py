"""Markdown with a label and boxes ahead of each block, in either of two spellings.

grounding   <|ref|>LABEL<|/ref|><|det|>[[x1, y1, x2, y2], ...]<|/det|>content
det         <|det|>LABEL [x1, y1, x2, y2]<|/det|>content
"""

import json
import re
from dataclasses import dataclass, field
from typing import get_args

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import markdown
from galley.server.ocr.parsers.blocks import Block, Kind

SCALE = 999

_MARKER = re.compile(r"<\|(/?(?:ref|det))\|>")
_CUT_MARKER = re.compile(r"<\|/?[a-z]{0,3}\|?\Z")
_CONTROL = re.compile(r"<｜end▁of▁sentence｜>|<\|grounding\|>")
_LABEL = re.compile(r"[a-z_]{0,40}")
# What is left of a `det` that was never closed; the rest of it is text.
_BROKEN_DET = re.compile(r"\s*+[a-z_]*+\s*+(?:\Z|\[[\d\s,.\[\]-]*\]|\[[\d\s,.\[\]-]*)")
_MAX_BOX_TEXT = 4096
_KINDS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)}
_KINDS |= {"sub_title": "title", "formula": "equation", "figure": "image"}


@dataclass
class _Region:
    label: str = ""
    boxes: list[Box] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    awaits_boxes: bool = False


def parse(output: str, size: Size) -> list[Block]:
    output = _CUT_MARKER.sub("", _CONTROL.sub("", output))
    output = output.replace("\\coloneqq", ":=").replace("\\eqqcolon", "=:")
    return [block for region in _regions(output, size) for block in _blocks(region)]


def _regions(output: str, size: Size) -> list[_Region]:
    preamble, *rest = _MARKER.split(output)
    markers, texts = rest[::2], rest[1::2]
    regions = [_Region(parts=[preamble])]
    for marker, text, following in zip(markers, texts, [*markers[1:], ""], strict=False):
        closed = following == f"/{marker}"
        if marker == "ref":
            regions.append(_Region(text.strip(), awaits_boxes=True))
        elif marker == "det":
            if not regions[-1].awaits_boxes:
                regions.append(_Region())
            region = regions[-1]
            region.awaits_boxes = False
            if not closed:
                broken = _BROKEN_DET.match(text)
                end = broken.end() if broken else 0
                region.parts.append(text[end:])
                text = text[:end]
            label, bracket, boxes = text.partition("[")
            region.label = region.label or label.strip()
            region.boxes = _boxes(bracket + boxes, size)
        else:
            regions[-1].parts.append(text)
            regions[-1].awaits_boxes &= not text.strip()
    return regions


def _boxes(text: str, size: Size) -> list[Box]:
    """The well-formed boxes of `[x1, y1, x2, y2]` or a list of such, each once."""
    if len(text) > _MAX_BOX_TEXT or re.search(r"\{|\[\s*\[\s*\[", text):
        return []
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return []
    boxes = (
        Box.scaled(corners, SCALE, size)
        for corners in (value if value and isinstance(value[0], list) else [value])
        if isinstance(corners, list)
        and len(corners) == 4
        and all(type(corner) is int for corner in corners)
    )
    return list(dict.fromkeys(box for box in boxes if box))


def _blocks(region: _Region) -> list[Block]:
    label, text = region.label, "".join(region.parts).strip()
    if not _LABEL.fullmatch(label):
        # Not a block type: prompts that locate text make the model put that text here.
        label, text = "text", f"{label}\n{text}"
    kind = _KINDS.get(label, "caption" if label.endswith("_caption") else "text")
    if not label:
        return markdown.split(text, None, Box.around(region.boxes))
    return markdown.region(text, kind, region.boxes, 1 if label == "title" else 2)
