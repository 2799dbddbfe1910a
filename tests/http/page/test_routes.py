"""The page's files and its Markdown, without a browser."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from galley.server.http.page import markdown, routes
from tests.http.harness import running


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in nodes)


def tree(text, html=True):
    return json.loads(markdown.tree(text, html))


def test_the_files_need_no_key_and_name_no_other_host():
    with running("--api-key", "secret") as front:
        for path in routes.FILES:
            reply = front.http.get(path)
            assert "default-src 'none'" in reply.headers["content-security-policy"]
            assert not re.search(r"https?://(?!www\.w3\.org/)", reply.text), path
        assert front.http.get("/static/routes.py").status_code == 401
        assert front.http.post("/page/markdown", content="*a*").status_code == 401
        front.http.headers["x-api-key"] = "secret"
        reply = front.http.post("/page/markdown", content="*é*")
        assert reply.json()[0] == ["p", {}, [["em", {}, ["é"]]]]
        long = front.http.post("/page/markdown", content="a" * (routes.MAX_BYTES + 1))
        assert long.status_code == 413


def test_the_flag_that_hides_the_docs_hides_the_page():
    with running("--disable-fastapi-docs") as front:
        assert {front.http.get(path).status_code for path in routes.FILES} == {404}


def test_html_in_a_chat_is_text():
    assert text_of(tree("Use <b>vector<int></b> &lt;", html=False)) == "Use <b>vector<int></b> <\n"


def test_an_ocr_page_keeps_its_tables_figures_and_formulas():
    page = '<table><tr><td colspan="2" class="x">A</td></tr></table>\n\n![](img-0.jpeg) $x_1^2$'
    found = {tag: attributes for tag, attributes, _ in elements(tree(page))}
    assert (found["td"], found["img"]["src"]) == ({"colspan": "2"}, "img-0.jpeg")
    assert "msubsup" in found


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("From $5 to $9", "From $5 to $9"),
        (r"See \[1\].", "See [1]."),
        (r"\[1\]", "[1]"),
        ("$x^$", "$x^$"),
    ],
)
def test_what_is_no_formula_reads_as_written(written, read):
    assert text_of(tree(written)) == f"{read}\n"


PIECES = [
    *(
        "<script>",
        "</script>",
        "<img src=x onerror=a>",
        "<a href=' javascript:a'>",
        "<svg>",
        "<!--",
    ),
    *("[a](javascript:a)", "[a](/v1/files)", "![a](http://127.0.0.1/a.png)", "<p style=a>", "</p>"),
    *(r"$\href{javascript:a}{b}$", r"$\text{<iframe>}$", "<![", "$", "`", "> ", "\n\n", "<b>" * 60),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.booleans())
def test_no_text_gives_a_script_a_link_or_a_picture_of_its_own(pieces, html):
    for tag, attributes, _ in elements(tree("".join(pieces), html)):
        assert tag not in ("script", "svg", "iframe")
        assert attributes.keys() <= {"alt", "display"}
