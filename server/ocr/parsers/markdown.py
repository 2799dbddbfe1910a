"""Splits a model's Markdown into code, tables and prose."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence

from galley.server.documents.geometry import Box, Size
from galley.server.ocr.parsers import tables
from galley.server.ocr.parsers.blocks import Block, Kind
from galley.server.ocr.parsers.escaping import fenced, markdown_in_html, sanitised

_DECORATION = re.compile(r"(`{3,}+|~{3,}+)[^`~]*+[`~]")
_HTML_TABLE = re.compile(
    r"(<table(?:\s[^<>]*)?>[^<>]{0,300}<(?:tr|td|th|tbody|caption|col).*?(?:</table>|\Z))",
    re.IGNORECASE | re.DOTALL,
)
_DELIMITER_CELL = re.compile(r":?-+:?")
_EMPTY_TABLE = re.compile(r"</?(?:table|tr)>|\s")
_HEADING = re.compile(r"#{2,6} |# (?!of )")
_ITEM = re.compile(r"([-*+]|\d{1,3}[.)]) ")
# What a model copies from a page, and Markdown would take for a heading or a bullet.
_NUMBER_SIGN = re.compile(r"^(?=# of )", re.MULTILINE)
_MINUS = re.compile(r"- [\d.$€£][^\n]*\Z")
_CENTRED = re.compile(r"</?center>")
_KIND_PATTERNS: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    ("title", re.compile(r"#{1,6} [^\n]*\Z")),
    ("equation", re.compile(r"\$\$|\\\[")),
    ("list", _ITEM),
)


def _fence(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """CommonMark would take `~~~ Chapter 1 ~~~` for a fence, and its words for the language."""
    text = state.src[state.bMarks[line] : state.eMarks[line]].lstrip()
    return not _DECORATION.match(text) and fence(state, line, end, silent)


# Block structure only, and without the table rule: see `_pipes_and_prose`.
_PARSER = MarkdownIt("zero").enable(["code", "fence"]).disable("inline")
_PARSER.block.ruler.at("fence", _fence, {"alt": ["paragraph"]})


def parse(output: str, size: Size) -> list[Block]:
    """A whole page with no layout."""
    return split(unwrapped(output), None, None)


def unwrapped(output: str) -> str:
    """Models often wrap a page in a fence, which is not code."""
    opening, _, body = output.strip().partition("\n")
    return body.removesuffix("```") if opening.strip() in ("```markdown", "```md") else output


def region(text: str, kind: Kind, boxes: list[Box], level: int) -> list[Block]:
    """The Markdown of an area that the model has labelled. `level` is for a title with none."""
    box = Box.around(boxes)
    if kind == "table" and box and not _EMPTY_TABLE.sub("", text):
        return [Block("table", box)]
    if kind == "title" and text and not _HEADING.match(text):
        text = f"{'#' * level} {text}"
    figures = [Block("image", each) for each in boxes if kind == "image"]
    # There may be text beside a figure or a table.
    return [*figures, *split(text, "text" if kind in ("image", "table") else kind, box)]


def split(text: str, kind: Kind | None, box: Box | None) -> list[Block]:
    """Prose becomes one block of `kind`; with None, each paragraph gets a guessed kind."""
    lines = text.splitlines()
    blocks: list[Block] = []
    start = 0
    for token in _PARSER.parse("\n".join(lines)):
        if token.type == "fence" and token.map:
            blocks += _tables_and_prose("\n".join(lines[start : token.map[0]]), kind, box)
            if code := token.content.removesuffix("\n"):
                blocks.append(Block("code", box, fenced(code, token.info)))
            start = token.map[1]
    return [*blocks, *_tables_and_prose("\n".join(lines[start:]), kind, box)]


def _tables_and_prose(text: str, kind: Kind | None, box: Box | None) -> Iterator[Block]:
    for number, piece in enumerate(_HTML_TABLE.split(text)):
        if number % 2 == 0:
            yield from _pipes_and_prose(piece, kind, box)
        elif rows := tables.from_html(piece):
            yield tables.block(rows, box, "html", tables.plain)


def _pipes_and_prose(text: str, kind: Kind | None, box: Box | None) -> Iterator[Block]:
    """Models miscount cells. markdown-it would then drop the extra ones, or the whole table."""
    lines = text.split("\n")
    start = at = 0
    while at + 1 < len(lines):
        if "|" not in lines[at] or not _is_delimiter_row(lines[at + 1]):
            at += 1
            continue
        end = at + 2
        while end < len(lines) and "|" in lines[end]:
            end += 1
        yield from _prose("\n".join(lines[start:at]), kind, box)
        rows = tables.from_pipes(lines[at:end])
        yield tables.block(rows, box, "markdown", _cell, markdown_in_html)
        start = at = end
    yield from _prose("\n".join(lines[start:]), kind, box)


def _cell(text: str) -> str:
    return sanitised(text, inline=True)


def _is_delimiter_row(line: str) -> bool:
    cells = line.strip().strip("|").split("|")
    return "|" in line and all(_DELIMITER_CELL.fullmatch(cell.strip()) for cell in cells)


def _prose(text: str, kind: Kind | None, box: Box | None) -> Iterator[Block]:
    text = _NUMBER_SIGN.sub(r"\\", _CENTRED.sub("", text))
    parts = [part.strip() for part in ([text] if kind else _paragraphs(text)) if part.strip()]
    for at, part in enumerate(parts):
        items = sum(bool(_ITEM.match(near)) for near in parts[max(at - 1, 0) : at + 2])
        if kind != "list" and items == 1 and _MINUS.match(part):
            part = "\\" + part
        guesses = (guess for guess, pattern in _KIND_PATTERNS if pattern.match(part))
        yield Block(kind or next(guesses, "text"), box, sanitised(part))


def _paragraphs(text: str) -> list[str]:
    """What is indented under a list's item stays with it."""
    groups: list[list[str]] = []
    for part in filter(str.strip, text.split("\n\n")):
        if groups and part.lstrip("\n")[0] in " \t" and _ITEM.match(groups[-1][0].lstrip()):
            groups[-1].append(part)
        else:
            groups.append([part])
    return ["\n\n".join(group) for group in groups]
