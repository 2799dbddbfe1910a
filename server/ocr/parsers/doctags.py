"""DocTags to blocks. docling-core reads the tables.

Its reader of whole pages drops an element that was cut off or that it does not know, and takes
`<a@b.org>` in a sentence for a tag.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from docling_core.types.doc.utils import parse_otsl_table_content

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import tables
from galley.server.ocr.parsers.blocks import Block, Kind
from galley.server.ocr.parsers.escaping import fenced, formula, literal
from galley.server.ocr.parsers.lists import List

SCALE = 500

_KINDS: dict[str, Kind] = {
    "title": "title",
    **{f"section_header_level_{level}": "title" for level in range(1, 7)},
    "text": "text",
    "paragraph": "text",
    "footnote": "text",
    "smiles": "text",
    "key": "text",
    "value": "text",
    "checkbox_selected": "text",
    "checkbox_unselected": "text",
    "handwritten_text": "text",
    "reference": "references",
    "references": "references",
    "caption": "caption",
    "formula": "equation",
    "code": "code",
    "list_item": "list",
    "page_header": "header",
    "page_footer": "footer",
    "otsl": "table",
    "document_index": "table",
    "picture": "image",
    "chart": "image",
}
_GROUPS = "doctag|ordered_list|unordered_list|form|group|inline|key_value_region|page_break"
_CELLS = "fcel|ecel|lcel|ucel|xcel|ched|rhed|srow|nl"
_NAMES = "|".join([*(_KINDS.keys() - {"key", "value"}), _GROUPS, _CELLS])
_TAG = re.compile(rf"<(/?)(?:({_NAMES})|(loc|key|value|link)_([0-9]{{1,6}}))>")
_CUT_TAG = re.compile(r"</?(?:loc|key|value|link)_[0-9]*\Z")
_CONTROL = re.compile(r"<\|end_of_text\|>|<end_of_utterance>")
_PICTURE_CLASS = re.compile(r"<[a-z_]+>")
_LANGUAGE = re.compile(r"\s*<_([^<>]{1,30})_>")
_BOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}
# Noncharacters stand in for the page's own angle brackets while docling-core reads the tags.
_HIDE = str.maketrans({"<": "\ufdd0", ">": "\ufdd1"})
_SHOW = str.maketrans({"\ufdd0": "<", "\ufdd1": ">"})


@dataclass
class _Element:
    name: str
    corners: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    cells: list[tuple[str, list[str]]] = field(default_factory=list)
    parent: List | None = None


def parse(output: str, size: Size) -> list[Block]:
    output = _CUT_TAG.sub("", _CONTROL.sub("", output))
    blocks: list[Block] = []
    last = None
    for element in _elements(output):
        if last and not element.parent:
            last.interrupt()
        last = element.parent
        blocks += _blocks(element, size)
    return blocks


def _elements(output: str) -> list[_Element]:
    """Flat and in reading order: a caption inside a table or picture follows it."""
    elements: list[_Element] = []
    stack: list[_Element] = []
    lists: list[List] = []

    def start(name: str) -> _Element:
        # Only captions and notes nest; anything else means that a closing tag is missing.
        del stack[1 if name in ("caption", "footnote") else 0 :]
        stack.append(_Element(name))
        elements.append(stack[-1])
        return stack[-1]

    parts = ["", "", "", "", *_TAG.split(output)]
    for at in range(0, len(parts), 5):
        closing, plain, numbered, digits, text = parts[at : at + 5]
        name = plain or numbered or ""
        if name == "loc":
            if stack and len(stack[-1].corners) < 4:
                stack[-1].corners.append(int(digits))
        elif name in _KINDS and closing:
            del stack[-1 if name in ("caption", "footnote") else 0 :]
        elif name in _KINDS:
            element = start(name)
            if name == "list_item":
                element.parent = lists[-1] if lists else List(ordered=False)
        elif name in _CELLS.split("|"):
            takes_cells = stack and _KINDS[stack[0].name] in ("table", "image")
            del stack[1:]
            (stack[0] if takes_cells else start("otsl")).cells.append((name, []))
        elif name in _GROUPS.split("|"):
            stack.clear()
            if name.endswith("_list") and closing:
                del lists[-1:]
            elif name.endswith("_list"):
                lists.append(List.inside(lists, ordered=name == "ordered_list"))
        if stack or text.strip():
            element = stack[-1] if stack else start("text")
            (element.cells[-1][1] if element.cells else element.texts).append(text)
    return elements


def _blocks(element: _Element, size: Size) -> Iterator[Block]:
    kind = _KINDS[element.name]
    box = Box.scaled(element.corners, SCALE, size) if len(element.corners) == 4 else None
    text = "".join(element.texts)
    if kind == "image":
        text = _PICTURE_CLASS.sub("", text)
        if box:
            yield Block("image", box)
    if kind == "code":
        language = _LANGUAGE.match(text)
        name = language[1].lower().removeprefix("unknown") if language else ""
        if code := text[language.end() if language else 0 :].strip():
            yield Block("code", box, fenced(code, name))
    elif content := _markdown(element, text.strip()):
        yield Block("text" if kind in ("table", "image") else kind, box, content)
    if any(rows := _rows(element.cells)):
        spans = any(cell.rows * cell.columns > 1 for row in rows for cell in row)
        yield tables.block(rows, box, "html" if spans else "markdown", tables.plain)
    elif kind == "table" and box and not text.strip():
        yield Block("table", box)


def _markdown(element: _Element, text: str) -> str:
    name = element.name
    if name in _BOXES:
        return (_BOXES[name] + literal(text, "inline")).rstrip()
    if not text:
        return ""
    if element.parent is not None:
        return element.parent.item(text)
    if _KINDS[name] == "title":
        level = 1 if name == "title" else min(int(name[-1]) + 1, 6)
        return f"{'#' * level} {literal(text, 'heading')}"
    return formula(text) if name == "formula" else literal(text)


def _rows(cells: list[tuple[str, list[str]]]) -> tables.Rows:
    tokens: list[str] = []
    for name, texts in cells:
        text = "".join(texts).strip().translate(_HIDE)
        if name in ("fcel", "ched", "rhed", "srow") and text:
            tokens.append(f"<{name}>{text}")
        elif text:  # After a token that takes none.
            tokens += [f"<{name}>", f"<fcel>{text}"]
        else:
            tokens.append(f"<{name}>" if name in ("lcel", "ucel", "xcel", "nl") else "<ecel>")
    # Drop empty rows: in docling-core they would shift the spans below them.
    lines = [list(line) for ends, line in groupby(tokens, "<nl>".__eq__) if not ends]
    if not lines:
        return []
    # docling-core reads the row below each span, and fails if that row is too short.
    for above, below in pairwise(lines):
        spans = [at for at, token in enumerate(above, 1) if token in ("<ucel>", "<xcel>")]
        below += ["<ecel>"] * (max(spans, default=0) - len(below))
    otsl = "<nl>".join(map("".join, lines))
    data: Any = parse_otsl_table_content(otsl)
    rows: tables.Rows = [[] for _ in range(data.num_rows)]
    # docling-core does not say which cells are headers, but it keeps their order.
    names = re.findall(r"<(fcel|ecel|ched|rhed|srow)>", otsl)
    for name, cell in zip(names, data.table_cells, strict=True):
        text, header = cell.text.translate(_SHOW), name in ("ched", "rhed")
        rows[cell.start_row_offset_idx].append(
            tables.Cell(text, cell.row_span, cell.col_span, header)
        )
    return rows
