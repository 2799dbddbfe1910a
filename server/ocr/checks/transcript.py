"""What the model wrote, as letters and digits alone, each with its place in the Markdown."""

import html
import re
import unicodedata
from bisect import bisect_right
from functools import lru_cache

from galley.server.documents.layer.contents import UNSPACED
from galley.server.ocr.parsers.blocks import Block

# Markup is overwritten with these, so that every character keeps its place.
ESCAPE, MARKUP, CELL, MATH = "\0\1\2\3"
_ENTITY = r"(?P<entity> &\#?\w{2,8}; )"
_IN_MARKDOWN = re.compile(
    rf"""(?P<math> \\\[ [^\]]* [\\^_=] [^\]]* \\\] | \\\( [^$]+? \\\)
                 | \$\$ [^$]+ \$\$ | \$(?!\s) [^$\n]+? (?<![\s\\])\$(?!\d) )
       | (?P<escape> \\[^\w\s] | \\_ ) | {_ENTITY}
       | (?P<styled> `[^`\n]+` | \[ [^\[\]\n]* \]\( [^\s()]* \) | ~~ [^~\n]+ ~~ )
       | ^\ *(?: \#+\ | >\ | [-*+]\ (?:\[[x\ ]\]\ ?)? ) | </?[a-z]+\ ?/?> | \*+""",
    re.VERBOSE | re.MULTILINE,
)
_IN_HTML = re.compile(
    rf"""(?P<math> \\\( [^<]+? \\\) | \$\$ [^$<]+ \$\$ | \$(?!\s) [^$<]+? (?<!\s)\$(?!\d) )
       | {_ENTITY} | (?P<cell> </t[dh]> ) | <[^<>]*> | \*\*""",
    re.VERBOSE,
)
_STYLED_HTML = re.compile(r"<(a|del|code)[ >].{0,1000}?</\1>")
_FENCES = re.compile(r"\A[^\n]*|[^\n]*\Z")
_STYLE = re.compile(r"\A(?:`|\[|~~)|(?:`|~~|\]\([^\s()]*\))\Z|\*+|</?[a-z]+ ?/?>")
_NOT_SHOWN_IN_MATH = re.compile(r"\\(?:begin|end)\{\w*\*?\}(?:\{[lcr| ]*\})?|\\[A-Za-z]+|[\W_]")
_RUN = re.compile(rf"(?=\w)[{UNSPACED}]|\d+|[^\W\d_{UNSPACED}]+")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


@lru_cache(maxsize=20_000)
def key(text: str) -> bytes:
    """What is compared: no case, accents, spaces or punctuation."""
    return _NOT_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", text).casefold()).encode()


class Transcript:
    """`letters` has the keys of all blocks, end to end. A position is an index into it."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.masks: list[str] = []
        self.styled: list[list[range]] = []  # Code, links and strikes, which take no more markup.
        self.bounds = [0]  # Where each block starts, and where the last ends.
        self.edges: set[int] = {0}  # Where a word may start or end.
        self.in_math: set[int] = set()
        self._starts: list[int] = []
        self._runs: list[tuple[int, int]] = []
        letters = bytearray()
        for block in blocks:
            mask, formulas = self._mask(block)
            for run in _RUN.finditer(mask):
                start = run.start()
                # `500` is not the end of `1,500`.
                if not re.fullmatch(r"\d[.,]\d", mask[max(start - 2, 0) : start + 1]):
                    self.edges.add(len(letters))
                self._starts.append(len(letters))
                self._runs.append(run.span())
                letters += key(run[0])
                if formulas and any(start in formula for formula in formulas):
                    self.in_math.update(range(self._starts[-1], len(letters)))
            self.bounds.append(len(letters))
        self.edges.add(len(letters))
        self.letters = bytes(letters)

    def block_at(self, position: int) -> int:
        return bisect_right(self.bounds, position) - 1

    def start_of(self, position: int) -> int:
        """The offset in its block's source of the character at `position`."""
        at = bisect_right(self._starts, position) - 1
        start, end = self._runs[at]
        before = self.letters[self._starts[at] : position]
        return min(start + len(before.decode(errors="ignore")), end - 1)

    def end_of(self, position: int) -> int:
        """The offset after the character that ends at `position`."""
        at = bisect_right(self._starts, position - 1) - 1
        is_last = position == (self._starts[at + 1 : at + 2] or [len(self.letters)])[0]
        return self._runs[at][1] if is_last else self.start_of(position - 1) + 1

    def between(self, position: int) -> str:
        """What stands before `position`, back to the letter before it in the same block."""
        block = self.block_at(position)
        start = self.end_of(position) if position > self.bounds[block] else 0
        return self.masks[block][start : self.start_of(position)]

    def tokens(self, start: int, end: int) -> list[range]:
        """Splits positions where the model wrote a space, a cell or a block."""
        first, last = (bisect_right(self._starts, at) for at in (start, end - 1))
        cuts = [
            at
            for at in dict.fromkeys(self._starts[first:last])
            if at in self.bounds
            or self.letters[at] >= 0xE3  # Chinese, Japanese or Korean, in UTF-8.
            or re.search(rf"[\s{CELL}{MATH}]", self.between(at))
        ]
        return [range(a, b) for a, b in zip([start, *cuts], [*cuts, end], strict=True) if a < b]

    def _mask(self, block: Block) -> tuple[str, list[range]]:
        formulas: list[range] = []
        styled: list[range] = []

        def hide(found: re.Match[str]) -> str:
            text = found[0]
            if found.lastgroup == "math":
                formulas.append(range(*found.span()))
                return _NOT_SHOWN_IN_MATH.sub(lambda part: MATH * len(part[0]), text)
            if found.lastgroup == "styled":
                styled.append(range(*found.span()))
                text = _STYLE.sub(lambda part: MARKUP * len(part[0]), text)
                return text if found[0][0] == "`" else re.sub(r"\\(?=\W|_)", ESCAPE, text)
            if found.lastgroup in ("escape", "entity"):
                shown = text[1] if found.lastgroup == "escape" else html.unescape(text)
                return shown.rjust(len(text), ESCAPE)
            return (CELL if found.lastgroup == "cell" else "").ljust(len(text), MARKUP)

        if block.kind == "code":
            mask = _FENCES.sub(lambda fence: MARKUP * len(fence[0]), block.content)
            styled.append(range(len(mask)))
        elif block.kind == "equation":
            mask = _NOT_SHOWN_IN_MATH.sub(lambda part: MATH * len(part[0]), block.content)
            formulas.append(range(len(mask)))
        else:
            mask = (_IN_HTML if block.html else _IN_MARKDOWN).sub(hide, source(block))
            styled += [range(*found.span()) for found in _STYLED_HTML.finditer(source(block))]
        self.masks.append(mask)
        self.styled.append(styled)
        return mask, formulas


def source(block: Block) -> str:
    """The form of a block that is compared and edited."""
    return block.html or block.content
