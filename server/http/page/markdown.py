"""Markdown as a tree of harmless elements, which the page builds without parsing any HTML.

A node is text, or `[tag, attributes, children]`. This runs in a worker process.
"""

import html
import json
import re
from html.parser import HTMLParser
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

_TAGS = frozenset(
    """p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code hr br a img b i u s em strong sub sup
    table caption thead tbody tr th td
    math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover
    mstyle mtable mtr mtd""".split()  # noqa: SIM905
)
_EMPTY = ("br", "hr", "img")
_NUMBER = re.compile(r"\d{1,9}")
_ATTRIBUTES = {
    "href": re.compile(r"(https?://|mailto:).*", re.IGNORECASE),
    "src": re.compile(r"img-\d+\.jpeg"),  # A figure's name, which the page looks up in the reply.
    "alt": re.compile(r".*"),
    "display": re.compile("block"),
    **dict.fromkeys(("colspan", "rowspan", "start"), _NUMBER),
}
_MAX_DEPTH = 100
# As in Pandoc, two prices in a sentence are no formula.
_MATH = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)", re.DOTALL
)


def tree(text: str, with_html: bool) -> str:
    """As JSON. OCR's Markdown has tables in HTML; in a chat, HTML is text like any other."""
    parser = MarkdownIt("commonmark", {"html": with_html}).enable(["table", "strikethrough"])
    parser.inline.ruler.before("escape", "math", _math)
    builder = _Builder()
    builder.feed(parser.render(text))
    builder.close()
    return json.dumps(builder.open[0][2])


def _math(state: StateInline, silent: bool) -> bool:
    found = _MATH.match(state.src, state.pos, state.posMax)
    if found is None or found.lastindex is None:
        return False
    # `\[1\]` is a citation whose brackets were escaped.
    if found.lastindex == 2 and not re.search(r"[=^]|\\[a-z]", found[2]):
        return False
    if not silent:
        from latex2mathml.converter import convert  # It loads a large table of symbols.

        try:
            markup = convert(
                found[found.lastindex], display="block" if found.lastindex < 3 else "inline"
            )
        except Exception:  # Its errors have no common class.
            markup = f"<code>{html.escape(found[0])}</code>"
        state.push("html_inline", "", 0).content = markup
    state.pos = found.end()
    return True


class _Builder(HTMLParser):
    """Any other tag is dropped, and what it holds is kept as text."""

    def __init__(self) -> None:
        super().__init__()
        self.open: list[Any] = [["", {}, []]]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag not in _TAGS or len(self.open) > _MAX_DEPTH:
            return
        kept = {
            name: value
            for name, value in attrs
            if name in _ATTRIBUTES and _ATTRIBUTES[name].fullmatch(value or "")
        }
        self.open[-1][2].append(node := [tag, kept, []])
        if tag not in _EMPTY:
            self.open.append(node)

    def handle_endtag(self, tag: str) -> None:
        if any(node[0] == tag for node in self.open[1:]):
            while self.open.pop()[0] != tag:
                pass

    def handle_data(self, data: str) -> None:
        self.open[-1][2].append(data)
