"""A page steers what the model writes, so the parsers must take any text at all."""
# ruff: noqa: SIM905

import html
import json
import os
import re
from html.parser import HTMLParser

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from galley.server.core.errors import invalid
from galley.server.documents.jobs import Geometry
from galley.server.ocr import schema
from galley.server.ocr.parsers import formats
from galley.server.ocr.reply import Assembler, PageResult

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "200"))
SIZE = (1191, 1684)
VIEWER = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])
VIEWER.validateLink = lambda _: True  # as many viewers do

TEXT = [
    *'a b 7 é 漢 \\ | ` `` ``` ~~~ $ $$ \\[ \\] < > ! [ ] ( ) # - 1. * _ & : ; " = /'.split(),
    *(" ", "    ", "\t", "\n", "\n\n", "\r", "\x00", "\x0c", "\u2028", "\ud800", "\ufdd0"),
    *("<script>", "<img src=x onerror=y>", "<a href=x>", "<!--", "-->", "<?x", "<http://x.y>"),
    *("![x](http://x.y)", "![x]", "\n[x]: http://x.y\n", "[x](javascript:y)", "&lt;", "script"),
    *(
        "](",
        "(javascript:y)",
        "]: javascript:y",
        "[x",
        "](http://x.y",
        "\\(",
        "\\)",
        "~~",
        "+",
        "&#64976;",
    ),
    *("<b>", "<br/>", "<code>", "</code>", "<center>", "</center>", "\n```\n", "\n|-|-|\n"),
]
HTML = "<table> </table> <tr> </tr> <td> </td> <th> <tbody> <caption> <table><tr><td>".split()
HTML += ["<td rowspan=3>", '<td colspan="2" onclick="x">', "<td colspan=0>"]
GROUNDING = [
    *"<|ref|> <|/ref|> <|det|> <|/det|> <|grounding|> <| |> ref det [[ ]] [1,2,30,40] , -1".split(),
    *(f"<|ref|>{label}<|/ref|>" for label in ("image", "table", "title", "list", "header")),
    *("<|det|>[[0, 0, 999, 999]]<|/det|>", "<|det|>image [5, 5, 900, 900]<|/det|>", "NaN"),
]
NAMES = (
    "doctag page_break text title section_header_level_2 caption footnote formula code list_item "
    "otsl chart picture ordered_list checkbox_selected key_1 value_1 key_value_region"
)
DOCTAGS = [
    *(f"<{slash}{name}>" for name in NAMES.split() for slash in ("", "/")),
    *"<fcel> <fcel>x <ecel> <lcel> <ucel> <xcel> <ched> <rhed> <srow> <nl> <nl>".split() * 2,
    *"<loc_1><loc_2><loc_300><loc_400> <loc_999999> <loc_0> <loc_ <_C_> <logo>".split(),
]
FIGURES = [
    *("---\nis_table: False\n---\n", "![a](page_1_2_300_400.png)", "![image](image_1.png)"),
    *("1,2,300,400", "![", "](page_", '<div style="x">', "</div>", "<span>", "\\$", "<p>"),
]
DOTS = [
    *'[{ }] },{ "text":" "bbox":[1,2,300,400], "bbox":[9e9,-1] ", "}'.split(),
    *r"\n \" \u003c \ud800".split(),
    *(f'"category":"{name}","text":"' for name in ("Table", "Formula", "Title", "Picture", "x")),
    *("\\ufdd00\\ufdd1", "<table><tr><td>", "&#64976;"),
]
TAGS = "div p b i del code ul ol li h2 math pre table tr td a".split()
CHANDRA = [
    *(f"<{slash}{name}>" for name in TAGS for slash in ("", "/")),
    *(f'<div data-bbox="1 2 300 400" data-label="{name}">' for name in ("Figure", "Table", "x")),
    *('<math display="block">', '<input value="<script>">', '<a href="javascript:y">', "&gt;"),
]
PIECES = {
    "grounding": GROUNDING + HTML,
    "doctags": DOCTAGS,
    "markdown": HTML,
    "olmocr": FIGURES + HTML,
    "lighton": FIGURES + HTML,
    "dots": DOTS,
    "chandra": CHANDRA + HTML,
}

HARMLESS = (
    "p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong s hr br a sub sup b i u del "
    "table thead tbody tr td th"
).split()


class Rendered(HTMLParser):
    """What a browser makes of the Markdown."""

    def __init__(self, markdown):
        super().__init__()
        self.pictures, self.comments, self.text = [], [], ""
        self.feed(VIEWER.render(markdown))
        self.close()

    def handle_starttag(self, tag, attributes):
        values = dict(attributes)
        if tag == "img":
            self.pictures.append(values["src"])
            return
        assert tag in HARMLESS
        assert values.keys() <= {"rowspan", "colspan", "class", "style", "start", "href", "title"}
        assert values.get("href", "#").startswith(("http://", "#"))

    def handle_data(self, data):
        self.text += data

    def handle_comment(self, data):
        self.comments.append(data)


@st.composite
def outputs(draw, output_format):
    """From a few kinds of piece at a time, so that rare sequences of them do occur."""
    pool = draw(st.lists(st.sampled_from(PIECES[output_format]), min_size=3, max_size=12))
    pool += draw(st.lists(st.sampled_from(TEXT), min_size=1, max_size=12))
    return "".join(draw(st.lists(st.sampled_from(pool), min_size=8, max_size=40)))


@pytest.mark.parametrize("output_format", PIECES)
@settings(max_examples=EXAMPLES)
@given(data=st.data(), finished=st.booleans())
def test_any_output_gives_a_page_that_is_safe_to_show(output_format, data, finished):
    output = data.draw(outputs(output_format))
    blocks = formats.parse(output_format, output, SIZE, finished)
    error = None if finished else invalid(output)
    reading = PageResult(0, "stop" if finished else "length", Geometry(SIZE, 144, 0), blocks, error)
    page, crops = Assembler(schema.Options(include_blocks=True)).page(reading)

    assert schema.OcrPage.model_validate_json(page.model_dump_json()) == page
    for block in page.blocks:
        assert 0 <= block.top_left_x < block.bottom_right_x <= SIZE[0]
        assert 0 <= block.top_left_y < block.bottom_right_y <= SIZE[1]
    seen = Rendered(page.markdown)
    assert seen.pictures == [f"img-{number}.jpeg" for number in range(len(crops))]
    assert [c.startswith(" truncated: length") for c in seen.comments] == [True] * (not finished)
    for table in (block for block in blocks if block.kind == "table"):
        for seen in (Rendered(table.html), Rendered(table.markdown)):
            assert seen.pictures == seen.comments == []


def written(output_format, kind, word):
    box = "<loc_1><loc_2><loc_300><loc_400>"
    if output_format == "doctags":
        if kind == "table":
            return f"<otsl>{box}<ched>{word}<lcel><nl><ecel><ecel><nl></otsl>\n"
        return f"<{kind}>{box}{word}</{kind}>\n"
    content = f"<table><tr><td>{word}</td><td></td></tr></table>" if kind == "table" else word
    if output_format == "dots":
        cell = {"bbox": [1, 2, 300, 400], "category": kind.title(), "text": content}
        return f"[{json.dumps(cell)}, "
    if output_format == "chandra":
        content = content if kind == "table" else f"<p><b>{content}</b></p>"
        return f'<div data-bbox="[1, 2, 300, 400]" data-label="{kind.title()}">{content}</div>'
    if output_format == "det":
        return f"<|det|>{kind} [1, 2, 300, 400]<|/det|>{content}\n"
    return f"<|ref|>{kind}<|/ref|><|det|>[[1, 2, 300, 400]]<|/det|>\n{content}\n\n"


@pytest.mark.parametrize("output_format", ["grounding", "det", "doctags", "dots", "chandra"])
@settings(max_examples=EXAMPLES // 2)
@given(
    kinds=st.lists(st.sampled_from(["text", "title", "table", "caption"]), min_size=1, max_size=5),
    data=st.data(),
)
def test_output_cut_anywhere_keeps_its_words_and_shows_no_marker(output_format, kinds, data):
    whole = "".join(written(output_format, kind, f"WORD{n}") for n, kind in enumerate(kinds))
    output = whole[: data.draw(st.integers(0, len(whole)))]
    text = " ".join(b.content for b in formats.parse(output_format, output, SIZE, finished=False))
    assert re.findall(r"WORD\d", text) == re.findall(r"WORD\d", output)
    assert not re.search(r"&lt;|<\||\|>|loc|300|bbox|text|{", text)


PLAIN = [*"ab7é \\|`~$<>![]()#-+*_&:;=.", "1. ", "&lt;", "&#33;", "<x>", "http://x.y", "    ", "\n"]
PLAIN += ["<b>", "</i>", "&copy"]
PLACES = {
    "text": ("doctags", "<text>{}</text>"),
    "title": ("doctags", "<title>{}</title>"),
    "item": ("doctags", "<list_item>x {}</list_item>"),
    "cell": ("doctags", "<otsl><fcel>{}<nl></otsl>"),
    "cell with a span": ("doctags", "<otsl><fcel>{}<lcel><nl></otsl>"),
    "HTML cell": ("markdown", "<table><tr><td>{}</td></tr></table>"),
    "HTML text": ("chandra", "<p>{}</p>"),
    "HTML bold item": ("chandra", "<ul><li>x <b>{}</b></li></ul>"),
    "HTML title": ("chandra", "<h2><del>{}</del></h2>"),
}


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=EXAMPLES // 2)
@given(st.lists(st.sampled_from(PLAIN), min_size=1, max_size=12).map("".join))
def test_plain_text_reads_the_same_when_rendered(place, text):
    # Math and pairs of tags are markup, and so is a fence in a model's Markdown.
    assume(text.count("$") < 2 and not re.search(r"\\[(\[].*\\[)\]]", text, re.DOTALL))
    assume(not (place == "HTML bold item" and "<b>" in text))
    output_format, form = PLACES[place]
    assume(output_format != "markdown" or not re.search("```|~~~", text))
    output = form.format(html.escape(text) if "HTML" in place else text)
    blocks = formats.parse(output_format, output, SIZE)
    forms = ("html", "markdown") if "cell" in place else ("content",)
    for markdown in ("\n\n".join(getattr(block, name) for block in blocks) for name in forms):
        assert Rendered(markdown).text.split() == ["x"] * ("item" in place) + text.split()


@pytest.mark.parametrize("output_format", ["markdown", "olmocr", "lighton", "dots"])
@settings(max_examples=EXAMPLES // 2)
@given(
    st.lists(st.sampled_from([*PLAIN, "word", "\n\n", "\n> ", "\n- "]), max_size=20).map("".join)
)
def test_a_models_markdown_loses_no_word(output_format, text):
    assume(not re.search(r"```|~~~|\]\(", text))  # A language or a target is not shown.
    output = json.dumps([{"text": text}]) if output_format == "dots" else text
    blocks = formats.parse(output_format, output, SIZE)
    seen = Rendered("\n\n".join(block.content for block in blocks)).text
    assert seen.count("word") == text.count("word")
