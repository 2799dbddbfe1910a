"""Writes Markdown that reads as the page does and is safe to render, whatever a model wrote.

mdformat writes it from tokens, so only the markup that we accept is left as markup.
"""

import html
import re
from collections.abc import Callable
from html.entities import html5
from types import SimpleNamespace
from typing import Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdformat.renderer import MDRenderer, RenderContext, RenderTreeNode

# Math and styling tags pass around the library, which would escape them.
# Dollars follow Pandoc's rule, so that two prices are not a formula.
_VERBATIM = r"""
    (?P<tag> </?(?:br\ ?/?|su[bp]|[biu]|code|del|em|strong)> )
  | (?P<math> \$\$ {0}+? \$\$ | \\\[ {0}+? \\\] | \\\( {0}+? \\\)
            | \$(?!\s) {0}+? (?<!\s)\$(?!\d) )
""".format(r"(?:[^\\$`\n] | \\[^()\[\]] | \n(?!\s*\n))")
_IN_TEXT = re.compile(_VERBATIM, re.VERBOSE)
# An escape, a code span and a link's target hold no math.
_IN_MARKDOWN = re.compile(_VERBATIM + r"| \\. | `[^`\n]+` | \]\([^\s()]*\)", re.VERBOSE)
# Noncharacters, which `printable` removes from the model's output.
_PLACEHOLDER = re.compile("\ufdd0([0-9]+)\ufdd1")
# Where a viewer that knows no math could see a tag, a link or a fence begin.
_LIVE = re.compile(r"<(?=[A-Za-z/!?])|!(?=\[)|\](?=[(:])|`(?=``)|~(?=~~)")
_SAFE_LINK = re.compile(r"https?://|mailto:|#", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufdd0\ufdd1]")
_ENTITY = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_ENTITIES = {"<": "&lt;", "\\<": "&lt;", "\\&": "&amp;"}


class _Reader(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _SAFE_LINK.match(url) is not None


_READER = _Reader("commonmark", {"html": False, "maxNesting": 1000}).enable("strikethrough")
_READER.disable(["autolink", "code", "fence", "image", "reference"])


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def decoded(source: str) -> str:
    """HTML's text. `html.unescape` alone would find an entity in `?a=1&copy=2`."""

    def character(entity: re.Match[str]) -> str:
        return (
            html.unescape(entity[0]) if entity[0][1] == "#" else html5.get(entity[0][1:], entity[0])
        )

    return printable(_ENTITY.sub(character, source))


def literal(text: str, place: Literal["paragraph", "heading", "inline"] = "paragraph") -> str:
    """Plain text, as one line of Markdown. A heading comes without its `#`."""

    def write(text: str) -> str:
        tokens = [_inline(text)]
        if place != "inline":
            tokens = [Token(f"{place}_open", "", 1), *tokens, Token(f"{place}_close", "", -1)]
        return _write(tokens).lstrip()

    return _around_verbatim(_IN_TEXT, " ".join(text.split()), write)


def sanitised(markdown: str, *, inline: bool = False) -> str:
    """A model's Markdown. HTML, images and links of other schemes become text."""
    read = _READER.parseInline if inline else _READER.parse
    try:
        return _around_verbatim(_IN_MARKDOWN, markdown, lambda text: _write(read(text)))
    except RecursionError:
        return literal(markdown, "inline" if inline else "paragraph")


def in_html(text: str) -> str:
    """The content of an HTML cell. A viewer that shows HTML as text finds no link in it."""
    return _around_verbatim(_IN_TEXT, text, _entities)


def markdown_in_html(markdown: str) -> str:
    """The same, for a cell that a model wrote in Markdown."""

    def write(text: str) -> str:
        return str(_READER.renderInline(text)).replace("](", "]&#40;")

    return _around_verbatim(_IN_MARKDOWN, markdown, write)


def formula(latex: str) -> str:
    return f"$${_inert(' '.join(latex.split()))}$$"


def fenced(code: str, language: str = "") -> str:
    """A code block that its own text cannot close."""
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    language = re.sub(r"[^\w+#.-]", "", language)
    return f"{fence}{language}\n{code}\n{fence}"


def _around_verbatim(pattern: re.Pattern[str], text: str, write: Callable[[str], str]) -> str:
    kept: list[str] = []
    lone = _lone_tags(pattern, text)

    def keep(match: re.Match[str]) -> str:
        if match.lastgroup is None or match.start() in lone:
            return match[0]
        kept.append(match["tag"] or _inert(match["math"]))
        return f"\ufdd0{len(kept) - 1}\ufdd1"

    written = write(pattern.sub(keep, text))
    written = _PLACEHOLDER.sub(lambda match: kept[int(match[1])], written)
    # Alone on its line, a tag would begin a block of HTML, in which escapes show as typed.
    return re.sub(r"(?m)^([\d\s>*+.)-]*</?[a-z]+ ?/?>)[ \t]*\n[ \t>]*(?=\S)", r"\1 ", written)


def _lone_tags(pattern: re.Pattern[str], text: str) -> set[int]:
    """Where a tag has no partner. It is then the page's own text, as in `vector<i>`."""
    lone = set()
    opened: dict[str, list[int]] = {}
    for match in pattern.finditer(text):
        if (tag := match["tag"]) and not tag.startswith("<br"):
            starts = opened.setdefault(tag.strip("</>"), [])
            if tag[1] != "/":
                starts.append(match.start())
            elif starts:
                starts.pop()
            else:
                lone.add(match.start())
    return lone.union(*opened.values())


def _inert(latex: str) -> str:
    """LaTeX has no escapes for these, but it ignores a space."""
    return _LIVE.sub(r"\g<0> ", latex)


def _entities(text: str) -> str:
    return html.escape(text, quote=False).replace("&gt;", ">").replace("](", "]&#40;")


def _inline(text: str) -> Token:
    return Token("inline", "", 0, children=[Token("text", "", 0, content=text)])


def _write(tokens: list[Token]) -> str:
    written = MDRenderer().render(tokens, {"parser_extension": [_STYLE]}, {}, finalize=False)
    # Strikes that touch would open a fence.
    return re.sub(r"(?<!\\)~{3,}", lambda run: "\\~" * len(run[0]), written)


def _children(node: RenderTreeNode, context: RenderContext) -> str:
    return "".join(child.render(context) for child in node.children)


def _text(text: str, *_: object) -> str:
    # Not every viewer takes a backslash before `<` or `&`, and mdformat misses the tag in `<<x>`.
    text = re.sub(r"\\.|<(?![ =])", lambda match: _ENTITIES.get(match[0], match[0]), text)
    return text.replace("~", "\\~") if text.count("~") > 1 else text


def _code(text: str, node: RenderTreeNode, _: RenderContext) -> str:
    # Viewers disagree on where a code span ends, so its content must be safe outside it too.
    return f"<code>{_write([_inline(node.content)])}</code>" if _LIVE.search(node.content) else text


def _link(node: RenderTreeNode, context: RenderContext) -> str:
    target = str(node.attrs["href"]).replace("(", "%28").replace(")", "%29")
    return f"[{_children(node, context)}]({target})"


def _list(node: RenderTreeNode, context: RenderContext) -> str:
    """mdformat would number the items anew, and take quadratic time."""
    items = []
    for item in node.children:
        marker = f"{item.info}{item.markup} "
        is_loose = any(block.type == "paragraph" and not block.hidden for block in item.children)
        text = ("\n\n" if is_loose else "\n").join(block.render(context) for block in item.children)
        items.append(marker + re.sub(r"\n(?=.)", "\n" + " " * len(marker), text))
    return "\n".join(items)


def _line_breaks(text: str, *_: object) -> str:
    """As two spaces, which more viewers know than a backslash."""
    return re.sub(r"(?s)\\.", lambda match: "  \n" if match[0] == "\\\n" else match[0], text)


_STYLE = SimpleNamespace(
    RENDERERS={
        "s": lambda node, context: f"~~{_children(node, context)}~~",
        "hr": lambda *_: "___",
        "link": _link,
        "bullet_list": _list,
        "ordered_list": _list,
    },
    POSTPROCESSORS={"text": _text, "code_inline": _code, "paragraph": _line_breaks},
)
