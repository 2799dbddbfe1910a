"""The words that a PDF's page holds as text, placed on the drawn page."""

import ctypes
import re
from dataclasses import dataclass
from typing import NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from galley.server.documents.geometry import Box


class Word(NamedTuple):
    text: str
    box: Box
    line: int


@dataclass(frozen=True)
class Layer:
    text: str  # What a reader sees, in the file's order, with its line breaks.
    hidden: str  # Text that is not drawn, such as a scanner's. It must never reach a reply.
    words: list[Word]


def read(page: pdfium.PdfPage, image: Image.Image, quarter_turns: int) -> Layer:
    text = page.get_textpage()
    count = text.count_chars()
    characters = "".join(chr(pdfium_c.FPDFText_GetUnicode(text, index)) for index in range(count))
    place = pdfium.PdfPosConv(page, (0, 0, *image.size, quarter_turns))
    words: list[Word] = []
    lines: dict[int, list[str]] = {}
    hidden = []
    line = 0
    for found in re.finditer(r"\S+|\n", characters):
        if found[0] == "\n":
            line += 1
            continue
        owner = pdfium_c.FPDFText_GetTextObject(text, ctypes.c_int(found.start()))
        if pdfium_c.FPDFTextObj_GetTextRenderMode(owner) == pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE:
            hidden.append(found[0])
            continue
        ends = [text.get_charbox(index, loose=True) for index in (found.start(), found.end() - 1)]
        xs, ys = zip(*(place.to_bitmap(*b[i : i + 2]) for b in ends for i in (0, 2)), strict=True)
        words.append(Word(found[0], Box(min(xs), min(ys), max(xs), max(ys)), line))
        lines.setdefault(line, []).append(found[0])
    return Layer("\n".join(map(" ".join, lines.values())), " ".join(hidden), words)
