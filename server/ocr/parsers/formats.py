"""From a recipe's `ocr.format` to the parser for it."""

import pkgutil
import re
from dataclasses import replace

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Size
from galley.server.ocr.parsers.blocks import Block
from galley.server.ocr.parsers.escaping import printable
from galley.server.ocr.parsers.figures import olmocr_says_turned

# Imported on demand, since docling-core takes seconds to import and only one format needs it.
PARSERS = {
    "grounding": "grounding:parse",
    "det": "grounding:parse",
    "doctags": "doctags:parse",
    "markdown": "markdown:parse",
    "olmocr": "figures:olmocr",
    "lighton": "figures:lighton",
    "dots": "dots:parse",
    "chandra": "chandra:parse",
    "chandra-2": "chandra:parse_2",
}
_CUT_TAG = re.compile(r"(?:<table>\s*+)?(?:</?[a-z_0-9]*+|<t[dh] [^<>]*+)?\Z")
_TAIL = 128
_MIN_REPEATS = 4


def parse(
    output_format: str, output: str, size: Size, finished: bool = True, seen: Size | None = None
) -> list[Block]:
    """The blocks of a page of `size` pixels, which the model saw at `seen`. Any text gives some."""
    output = printable(output)
    if not finished:
        output = _CUT_TAG.sub("", without_loop(output))
    parser = pkgutil.resolve_name(parser_name(output_format))
    blocks: list[Block] = parser(output, seen or size)
    if seen and seen != size:
        blocks = [
            replace(block, box=block.box and block.box.resized(seen, size)) for block in blocks
        ]
    figures = set()
    kept = []
    for block in blocks:
        if block not in figures:
            kept.append(block)
        if block.kind == "image":
            figures.add(block)
    return kept


def parser_name(output_format: str) -> str:
    return f"{__package__}.{PARSERS[output_format]}"


def doubts(output_format: str, output: str) -> list[Finding]:
    """What the model itself says against its reading."""
    if output_format == "olmocr" and olmocr_says_turned(output):
        return [Finding("doubt", "orientation", "The model says that the page is not upright.")]
    return []


def without_loop(output: str) -> str:
    """Cut text that ends in an exact loop back to one repetition."""
    tail = output[-_TAIL:]
    found = output.rfind(tail, 0, len(output) - 1)
    for _ in range(_TAIL):
        period = len(output) - len(tail) - found
        if found < 0 or not 0 < period * _MIN_REPEATS <= len(output):
            break
        if output.endswith(output[-period:] * _MIN_REPEATS):
            # Whole repetitions only, so that the text still ends where the model was stopped.
            end = len(output)
            while output.endswith(output[-period:], 0, end - period):
                end -= period
            return output[:end]
        found = output.rfind(tail, 0, found + len(tail) - 1)
    return output
