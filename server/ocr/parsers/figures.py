"""Markdown in which an image with a made-up file name stands for each figure.

olmocr    front matter, then ![DESCRIPTION](page_X_Y_WIDTH_HEIGHT.png)
lighton   ![image](image_1.png), which the bbox models follow with x1,y1,x2,y2
"""

import re
from collections.abc import Callable

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import markdown
from galley.server.ocr.parsers.blocks import Block

# The model reads 1,288 pixels, but its training labels were written on pages of this length.
OLMOCR_SIDE = 2048
LIGHTON_SCALE = 1000

_N = "([0-9]{1,5})"
_ALT = r"!\[(?:[^\[\]\n]|\[[^\[\]\n]*\])*+\]"
_OLMOCR = re.compile(rf"{_ALT}\((?:page_{_N}_{_N}_{_N}_{_N}|page_\w*)\.png\)")
_LIGHTON = re.compile(rf"{_ALT}\(image\w*\.png\)(?: ?{_N}, ?{_N}, ?{_N}, ?{_N})?")
_FIELDS = "primary_language|is_rotation_valid|rotation_correction|is_table|is_diagram"
_FRONT_MATTER = re.compile(rf"\A\s*---\n(?:(?:{_FIELDS}):.*(?:\n|\Z))+(?:---|[a-z_-]*\Z)?")
_TURNED = re.compile(r"^is_rotation_valid: *false", re.IGNORECASE | re.MULTILINE)
# Code is left as it is, and a figure must not cut a table in two.
_CODE = r"^```(?!markdown|md).*?(?:^```|\Z)|`[^`\n]+`"
_PARTS = re.compile(rf"(?ms)({_CODE})|(<table[\s>].*?(?:</table>|\Z)|(?:^\|[^\n]*\n?)+)")
_LAYOUT = re.compile(rf"(?ms)({_CODE})|[ \t]?</?(div|p)(?:\s[^<>]*)?>\s*|</?span(?:\s[^<>]*)?>")
# It escapes some formulas' dollars. Two prices have none of these signs between them.
_ESCAPED_MATH = re.compile(
    rf"(?ms)({_CODE})|\\\$(?!\s)([A-Za-z]|(?=[^$\n]*?(?:[_^]|\\[a-z]))[^$\n]+?)(?<!\s)\\\$(?!\d)"
)


def olmocr(output: str, size: Size) -> list[Block]:
    width, height = (max(side * OLMOCR_SIDE // max(size), 1) for side in size)

    def box(x: int, y: int, across: int, down: int) -> Box | None:
        return Box(x, y, x + across, y + down).resized((width, height), size)

    return _blocks(_FRONT_MATTER.sub("", output), _OLMOCR, box)


def olmocr_says_turned(output: str) -> bool:
    front_matter = _FRONT_MATTER.match(output)
    return bool(front_matter and _TURNED.search(front_matter[0]))


def lighton(output: str, size: Size) -> list[Block]:
    output = _LAYOUT.sub(lambda found: found[1] or "\n\n" * bool(found[2]), output)
    output = _ESCAPED_MATH.sub(lambda found: found[1] or f"${found[2]}$", output)
    return _blocks(output, _LIGHTON, lambda *corners: Box.scaled(corners, LIGHTON_SCALE, size))


def _blocks(output: str, figure: re.Pattern[str], to_box: Callable[..., Box | None]) -> list[Block]:
    blocks: list[Block] = []
    texts: list[str] = []

    def add(found: re.Match[str]) -> None:
        if found[1] and (box := to_box(*map(int, found.groups()))):
            blocks.extend([*markdown.split("".join(texts), None, None), Block("image", box)])
            texts.clear()

    parts = ["", "", *_PARTS.split(markdown.unwrapped(output))]
    for code, table, prose in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        texts.append(code or figure.sub("", table or ""))
        for found in figure.finditer(table or ""):
            add(found)
        end = 0
        for found in figure.finditer(prose):
            texts.append(prose[end : found.start()])
            add(found)
            end = found.end()
        texts.append(prose[end:])
    return [*blocks, *markdown.split("".join(texts), None, None)]
