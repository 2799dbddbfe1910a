"""A model's HTML to blocks. Only known tags are tags: html.parser would drop the `<y` of `x<y`."""

import html
import re

from galley.server.documents.geometry import Box
from galley.server.ocr.parsers import tables
from galley.server.ocr.parsers.blocks import Block, Kind
from galley.server.ocr.parsers.escaping import decoded, fenced, formula, literal
from galley.server.ocr.parsers.lists import List

_STYLES = {name: name for name in ("b", "i", "u", "sub", "sup", "code", "del")}
_STYLES |= {"strong": "b", "em": "i", "s": "del"}
_CELLS = ("table", "thead", "tbody", "tfoot", "caption", "tr", "td", "th")
_BREAKS = ("p", "hr", "ul", "ol", "li", *(f"h{level}" for level in range(1, 7)))
# A page shows no link's target, so a model could only have made it up.
_OTHERS = ("br", "input", "img", "a", "span", "small", "big", "chem", "math", "pre")
_ATTRIBUTES = (
    r"""(?:\s+(?:[\w-]+=(?:"[^"]*"|'[^']*'|[^\s<>"']+)|checked|disabled|display)){0,12}+"""
)
_TAG = re.compile(
    rf"<(math|pre)({_ATTRIBUTES})\s*>(.*?)(?:</\1>|(?=</(?:p|td|th|li)>)|\Z)"
    rf"|<(/?)({'|'.join([*_STYLES, *_CELLS, *_BREAKS, *_OTHERS])})({_ATTRIBUTES})\s*/?>",
    re.DOTALL,
)
_IN_CODE = re.compile(r"</?(?:code|b|i|span)(?:\s[^<>]*)?>|(<br ?/?>)")
# Where Markdown's own marks are sure to be read as such. Elsewhere the tags stay.
_MARKABLE = re.compile(r"(?<!\S)<(b|i|del)>(?!\s)([^<*~]+)(?<![\s\\])</\1>(?![^\s.,;:)])")
_MARKS = {"b": "**", "i": "*", "del": "~~"}


def blocks(source: str, kind: Kind, box: Box | None) -> list[Block]:
    """The prose between two tables, formulas or pieces of code is one block of `kind`."""
    writer = _Writer(kind, box)
    end = 0
    for tag in _TAG.finditer(source):
        writer.text(source[end : tag.start()])
        end = tag.end()
        if tag[1] == "math":
            writer.math(decoded(tag[3]), "display" in tag[2] and "inline" not in tag[2])
        elif tag[1]:
            writer.code(_IN_CODE.sub(lambda found: "\n" * bool(found[1]), tag[3]))
        else:
            writer.tag(tag[5], tag[6], closing=bool(tag[4]))
    writer.text(source[end:])
    writer.end_block()
    return writer.blocks


def attribute(attributes: str, name: str) -> str | None:
    found = re.search(rf"""\s{name}=(?:"([^"]*)"|'([^']*)'|(\S+))""", attributes)
    return "".join(found.groups("")) if found else None


class _Writer:
    def __init__(self, kind: Kind, box: Box | None) -> None:
        self.blocks: list[Block] = []
        self._kind, self._box = kind, box
        self._pieces: list[str] = []  # The HTML of the open paragraph or table.
        self._styles: dict[str, int] = {}  # Where among those each open style began.
        self._prose: list[str] = []
        self._lists: list[List] = []
        self._tables = 0
        self._opened = ""  # The tag that says what the next paragraph is.
        self._after_math = self._after_item = self._has_dollar = False

    def text(self, text: str) -> None:
        if text:  # A dollar before a digit ends no formula.
            self._pieces.append(" " * (self._after_math and text[0].isdigit()) + text)
            self._after_math = False
            self._has_dollar |= "$" in text

    def math(self, latex: str, display: bool) -> None:
        if not (latex := " ".join(latex.split())):
            return
        if display and not self._tables:
            self._add(Block("equation", self._box, formula(latex)))
        else:
            apart = " " * (self._has_dollar or self._after_math)
            self._pieces.append(f"{apart}${html.escape(latex)}$")
            self._after_math = True

    def code(self, source: str) -> None:
        if self._tables:
            self.text(source.replace("<", "&lt;"))
        elif (code := decoded(source).strip("\n")).strip():
            self._add(Block("code", self._box, fenced(code)))

    def tag(self, name: str, attributes: str, *, closing: bool) -> None:
        if style := _STYLES.get(name):
            self._style(style, closing)
        elif name == "input" and attribute(attributes, "type") in ("checkbox", "radio"):
            self.text("☑ " if re.search(r"\schecked", attributes) else "☐ ")
        elif name == "input":
            self.text(f" {attribute(attributes, 'value') or ''} ")
        elif name == "br":
            self.text("<br>")
        elif name in _CELLS:
            self._cell(name, attributes, closing)
        elif name in _BREAKS and self._tables:
            self.text(" ")
        elif name in _BREAKS:
            self._end_paragraph()
            self._structure(name, attributes, closing)

    def end_block(self) -> None:
        if self._tables:
            self._tables = 0
            if rows := tables.from_html(self._take()):
                self.blocks.append(tables.block(rows, self._box, "html", tables.plain))
        self._end_paragraph()
        if self._prose:
            self.blocks.append(Block(self._kind, self._box, "".join(self._prose[1:])))
        self._prose = []
        self._leave_list()

    def _add(self, block: Block) -> None:
        self.end_block()
        self.blocks.append(block)

    def _style(self, name: str, closing: bool) -> None:
        """Writes only whole pairs."""
        if not closing:
            self._styles.setdefault(name, len(self._pieces))
            self._pieces.append("")
        elif (start := self._styles.pop(name, None)) is not None and self._pieces[-1]:
            self._pieces[start] = f"<{name}>"
            self._pieces.append(f"</{name}>")

    def _cell(self, name: str, attributes: str, closing: bool) -> None:
        if not self._tables and not closing:
            self.end_block()
            self._tables = int(name != "table")
        if name == "table" and closing and self._tables == 1:
            self.end_block()
        elif self._tables or not closing:
            self._tables += (name == "table") * (-1 if closing else 1)
            spans = " ".join(re.findall(r"(?:row|col)span=\W?\d+", attributes))
            # A table inside a cell becomes that cell's text.
            is_inner = self._tables > 1 or (name == "table" and closing)
            self._pieces.append(" " if is_inner else f"<{'/' * closing}{name} {spans}>")
            self._styles, self._has_dollar = {}, False

    def _structure(self, name: str, attributes: str, closing: bool) -> None:
        if name in ("ul", "ol") and closing:
            del self._lists[-1:]
        elif name in ("ul", "ol"):
            self._lists.append(List.inside(self._lists, ordered=name == "ol"))
            if start := re.search(r"\sstart=\W?([1-9][0-9]{0,5})", attributes):
                self._lists[-1].items = int(start[1]) - 1
        if name not in ("p", "hr"):
            self._opened = "" if closing else name

    def _end_paragraph(self) -> None:
        if not (text := " ".join(decoded(self._take()).split())):
            return
        is_item = self._opened == "li"
        if is_item:
            line = (self._lists[-1] if self._lists else List(ordered=False)).item(text)
        elif self._opened[1:].isdigit():
            line = f"{'#' * int(self._opened[1:])} {literal(text, 'heading')}"
        else:
            line = literal(text)
        line = _MARKABLE.sub(lambda found: found[2].join([_MARKS[found[1]]] * 2), line)
        self._prose += ["\n" if is_item and self._after_item else "\n\n", line]
        self._opened, self._after_item = "", is_item
        if not is_item:
            self._leave_list()

    def _leave_list(self) -> None:
        self._after_item = False
        if self._lists:
            self._lists[-1].interrupt()

    def _take(self) -> str:
        source = "".join(self._pieces)
        self._pieces, self._styles = [], {}
        self._after_math = self._has_dollar = False
        return source
