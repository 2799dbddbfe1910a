"""Each model's output, to blocks."""

import pytest

from galley.server.documents.geometry import Box
from galley.server.ocr.parsers.formats import parse, without_loop

SIZE = (999, 1998)


def read(output_format, output, **options):
    return [(block.kind, block.content) for block in parse(output_format, output, SIZE, **options)]


def region(label, content="", boxes="[[10, 20, 30, 40]]"):
    return f"<|ref|>{label}<|/ref|><|det|>{boxes}<|/det|>\n{content}\n\n"


def element(name, content="", corners=(50, 100, 250, 500)):
    return f"<{name}>{''.join(f'<loc_{n}>' for n in corners)}{content}</{name}>\n"


def test_grounding_labels_become_mistrals_types():
    output = (
        "Before any marker.\n"
        + region("title", "Report")
        + region("sub_title", "### Part")
        + region("text", "Let \\( a \\coloneqq b \\eqqcolon c \\).")
        + region("equation", "\\[ x<y \\]")
        + region("image")
        + region("image_caption", "<center>Figure 1</center>")
        + region("table_footnote", "A note")
        + "<｜end▁of▁sentence｜>"
    )
    assert read("grounding", output) == [
        ("text", "Before any marker."),
        ("title", "# Report"),
        ("title", "### Part"),
        ("text", "Let \\( a := b =: c \\)."),
        ("equation", "\\[ x< y \\]"),
        ("image", ""),
        ("caption", "Figure 1"),
        ("text", "A note"),
    ]


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ("[[10, 20, 30, 40]]", (10, 40, 30, 80)),
        ("[10,20,30,40]", (10, 40, 30, 80)),
        ("[[10, 20, 30, 40], [5, 50, 20, 60]]", (5, 40, 30, 120)),
        ("[[-5, 0, 1200, 999]]", (0, 0, 999, 1998)),
        ("[[30, 20, 10, 40], [1, 1, 2, 2]]", (1, 2, 2, 4)),
        ("[[10, 20, 10, 40]]", None),
        ("[[10, 20, 30]]", None),
        ("[[1.5, 2, 3, 4]]", None),
        ("[[true, 2, 3, 4]]", None),
        ("[[1, 2, 3, " + "9" * 5000 + "]]", None),
        ("[" * 2000 + "]" * 2000, None),
        ("[[1 + 1, 2, 3, 4]]", None),
        ("[]", None),
        ("", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_box_is_dropped_and_its_text_kept(boxes, expected):
    (block,) = parse("grounding", region("text", "Kept", boxes), SIZE)
    assert (block.content, block.box) == ("Kept", expected)


def test_pixels_are_rounded_down():
    (block,) = parse("grounding", region("text", "x", "[[1, 1, 998, 999]]"), (1191, 1684))
    assert block.box == (1, 1, 1189, 1684)


def test_the_other_spelling_and_loose_markers():
    expected = parse("grounding", region("title", "One") + region("image"), SIZE)
    det = "<|det|>title [10, 20, 30, 40]<|/det|>One\n<|det|>image [10, 20, 30, 40]<|/det|>"
    loose = (region("title", "One") + region("image")).replace("|><|", "|> \n<|")
    assert parse("det", det, SIZE) == parse("grounding", loose, SIZE) == expected


def test_located_text_is_kept_as_text():
    assert read("grounding", region("Total: 12 ../x")) == [("text", "Total: 12 ../x")]


def test_a_table_is_written_afresh_in_both_forms():
    html = (
        '<table onclick="x()"><tr><td rowspan="2">A|a</td><td colspan=2>B</td></tr>'
        "<tr><td></td><td><script>1</script></td></tr></table>"
    )
    (table,) = parse("grounding", region("table", html), SIZE)
    assert table.content == table.html
    assert table.html == (
        '<table><tr><td rowspan="2">A|a</td><td colspan="2">B</td></tr>'
        "<tr><td></td><td>&lt;script>1&lt;/script></td></tr></table>"
    )
    assert table.markdown.splitlines() == [
        "| A\\|a | B |  |",
        "| --- | --- | --- |",
        "|  |  | &lt;script>1&lt;/script> |",
    ]


def test_a_cut_off_table_is_closed():
    assert read("grounding", region("table", "<table><tr><td>a</td><td>b")) == [
        ("table", "<table><tr><td>a</td><td>b</td></tr></table>")
    ]


def test_spans_cannot_describe_a_grid_of_any_size():
    (table,) = parse("markdown", "<table><tr>" + "<td rowspan=9999 colspan=9999>x" * 50, SIZE)
    assert len(table.markdown) < 1000


def test_plain_markdown_is_typed_by_its_looks():
    output = "```markdown\n# T\n\nText\n\n- a\n- b\n\n| a | b |\n|--|:-:|\n| 1 | 2 |\n\n$$x$$\n```"
    assert read("markdown", output) == [
        ("title", "# T"),
        ("text", "Text"),
        ("list", "- a\n- b"),
        ("table", "| a | b |\n| --- | --- |\n| 1 | 2 |"),
        ("equation", "$$x$$"),
    ]


@pytest.mark.parametrize("delimiters", ["|-|-|", "|-|-|-|"])
def test_a_pipe_table_with_miscounted_cells_loses_none(delimiters):
    assert read("markdown", f"|a|b|\n{delimiters}\n|1|2|3|\nText") == [
        ("table", "| a | b |  |\n| --- | --- | --- |\n| 1 | 2 | 3 |"),
        ("text", "Text"),
    ]


def test_a_less_than_sign_in_a_cell_is_not_a_tag():
    (table,) = parse("markdown", "<table><tr><td>$x<y$</td><td>2</td></tr></table>", SIZE)
    assert table.html == "<table><tr><td>$x< y$</td><td>2</td></tr></table>"


def test_a_decorated_heading_does_not_open_a_fence():
    assert read("markdown", "~~~ One ~~~\n\nText") == [
        ("text", r"\~\~\~ One \~\~\~"),
        ("text", "Text"),
    ]


def test_code_stays_as_written_and_its_fence_is_closed():
    assert read("markdown", "Run:\n```html\n<b>a</b> ![x](y)") == [
        ("text", "Run:"),
        ("code", "```html\n<b>a</b> ![x](y)\n```"),
    ]


def test_doctags():
    caption = element("caption", "Figure 1")
    output = (
        "<doctag>"
        + element("page_header", "Draft")
        + element("title", "Report")
        + element("section_header_level_1", "Part")
        + element("text", "Write to <a@b.org> if 1 < 2 & 3 > 2.")
        + f"<unordered_list>{element('list_item', '· one')}</unordered_list>"
        + f"<ordered_list>{element('list_item', 'a')}{element('list_item', 'b')}</ordered_list>"
        + element("formula", "a_1 = b^2")
        + element("code", "<_Python_>if a<b:\n    pass")
        + element("checkbox_selected", "Agreed")
        + element("picture", f"<bar_chart>{caption}")
        + element("otsl", "<ched>A<ched>B<nl><fcel>1<ecel><nl>")
        + element("otsl", "<ched>A<lcel><nl><fcel>1<fcel>2<nl>")
        + element("page_footer", "7")
        + "</doctag><|end_of_text|>"
    )
    assert read("doctags", output) == [
        ("header", "Draft"),
        ("title", "# Report"),
        ("title", "## Part"),
        ("text", "Write to &lt;a@b.org> if 1 < 2 & 3 > 2."),
        ("list", "- one"),
        ("list", "1. a"),
        ("list", "2. b"),
        ("equation", "$$a_1 = b^2$$"),
        ("code", "```python\nif a<b:\n    pass\n```"),
        ("text", "- [x] Agreed"),
        ("image", ""),
        ("caption", "Figure 1"),
        ("table", "| A | B |\n| --- | --- |\n| 1 |  |"),
        ("table", '<table><tr><th colspan="2">A</th></tr><tr><td>1</td><td>2</td></tr></table>'),
        ("footer", "7"),
    ]
    assert {block.box for block in parse("doctags", output, SIZE)} == {(99, 399, 499, 1998)}


def test_doctags_keep_an_element_that_was_cut_off_or_has_no_box():
    output = "<doctag><text>No box</text>" + element("text", "Cut he").removesuffix("</text>\n")
    assert read("doctags", output) == [("text", "No box"), ("text", "Cut he")]


@pytest.mark.parametrize(
    ("output_format", "output"),
    [
        ("doctags", element("otsl")),
        ("doctags", element("otsl", "<nl>")),
        ("grounding", region("table", "", "[[99, 200, 499, 999]]")),
        ("grounding", region("table", "<table></table>", "[[99, 200, 499, 999]]")),
    ],
)
def test_a_table_with_no_cells_keeps_its_box(output_format, output):
    (table,) = parse(output_format, output, SIZE)
    assert (table.kind, table.content) == ("table", "")
    assert table.box == pytest.approx((99, 399, 499, 1998), abs=1)


def test_a_doctags_table_may_be_cut_off_beneath_a_span():
    (table,) = parse("doctags", "<otsl><fcel>a<fcel>b<nl><fcel>c<ucel><nl><fcel>d", SIZE)
    assert table.markdown == "| a | b |\n| --- | --- |\n| c |\n| d |  |"


def test_a_loop_is_cut_back_to_one_turn():
    assert without_loop("Start. " + "Again and again. " * 50) == "Start. Again and again. "
    assert without_loop("Start. " + "-" * 999) == "Start. -"
    assert without_loop("") == ""
    unlooped = "".join(f"Line {number}. " for number in range(99))
    assert without_loop(unlooped) == unlooped


def test_only_an_unfinished_page_loses_its_repeats():
    output = region("text", "Same") * 30
    assert len(read("grounding", output)) == 30
    assert len(read("grounding", output, finished=False)) == 1


@pytest.mark.parametrize(
    ("quarter_turns", "expected"), [(1, (2, 7, 6, 9)), (2, (7, 14, 9, 18)), (3, (14, 1, 18, 3))]
)
def test_a_box_is_turned_back_with_its_page(quarter_turns, expected):
    assert Box(1, 2, 3, 6).turned_back(quarter_turns, (10, 20)) == expected


@pytest.mark.parametrize(
    ("text", "markdown"),
    [
        ("CO$_{2}$ and H$_{2}$O", "CO$_{2}$ and H$_{2}$O"),
        ("For $5, a vector<int>", "For $5, a vector&lt;int>"),
        ("$5 or $6 for a_b *c*", r"$5 or $6 for a_b \*c\*"),
        ("accounts_payable@example.org/terms_v2", "accounts_payable@example.org/terms_v2"),
        ("# of units", r"\# of units"),
        ("- 5 degrees", r"\- 5 degrees"),
        ("1984. It rained", r"1984\. It rained"),
        ("AT&T wrote &lt; [1]", "AT&T wrote &amp;lt; [1]"),
        ("[x](javascript:y)", r"\[x\](javascript:y)"),
    ],
)
def test_doctags_text_is_only_text(text, markdown):
    assert read("doctags", element("text", text)) == [("text", markdown)]


def test_doctags_lists_keep_their_depth_and_the_pages_own_labels():
    def items(*texts):
        return "".join(element("list_item", text) for text in texts)

    inner = f"<unordered_list>{items('- pear', '- 5 degrees')}</unordered_list>"
    output = f"<ordered_list>{items('a')}{inner}{items('b', '4.2 x', '(c) y', '9) z')}"
    assert [content for _, content in read("doctags", output)] == [
        *("1. a", "   - pear", r"   - \- 5 degrees"),
        *("2. b", "- 4.2 x", "- (c) y", "9) z"),
    ]


@pytest.mark.parametrize(
    "markdown",
    [
        "**Bold**, *slanted*, ~~struck~~, `a*b` and x<sup>2</sup>",
        "[Terms](https://example.org/a_b?c=$1$) and [mail](mailto:a@example.org)",
        "3. Third\n   - inner\n7. Seventh",
        "> Quoted  \n> twice",
        "$$\na_1 * b_2\n- c * d\n$$",
        r"\[ a \\[2pt] \{b_1\} * c_2 \]",
    ],
)
def test_a_models_own_markdown_is_kept(markdown):
    assert read("markdown", markdown) == [(read("markdown", markdown)[0][0], markdown)]


@pytest.mark.parametrize(
    ("markdown", "safe"),
    [
        ("[x](javascript:y)", r"\[x\](javascript:y)"),
        ("[x](&#106;avascript:y)", r"\[x\](javascript:y)"),
        ("[x]: javascript:y", r"\[x\]: javascript:y"),
        ("![x](https://example.org)", r"\![x](https://example.org)"),
        ("$[x](javascript:y)$", "$[x] (javascript:y)$"),
        ("[$![x$](https://example.org)", "[$! [x$](https://example.org)"),
        ("~~~x~~~", r"\~\~\~x\~\~\~"),
        ("<<x>", "&lt;&lt;x>"),
        ("`<i a>`", "<code>&lt;i a></code>"),
    ],
)
def test_what_could_run_or_be_fetched_becomes_text(markdown, safe):
    assert read("markdown", markdown) == [("text", safe)]


@pytest.mark.parametrize("output", ["*" * 4000 + "word" + "*" * 4000, "> " * 3000 + "word"])
def test_markdown_of_any_depth_keeps_its_words(output):
    ((_, content),) = read("markdown", output)
    assert "word" in content


@pytest.mark.parametrize(
    ("output", "markdown"),
    [
        ("# of units", r"\# of units"),
        ("- 5 degrees", r"\- 5 degrees"),
        ("- 5 pears\n\n- 6 plums", "- 5 pears\n\n- 6 plums"),
        ("1. a\n\n   - b\n\n     - c\n\nText", "1. a\n\n   - b\n\n     - c\n\nText"),
        ("A vector<i> and <b>this</b>", "A vector&lt;i> and <b>this</b>"),
        ("Price $5: vector<int> <https://x.org>", "Price $5: vector&lt;int> &lt;https://x.org>"),
    ],
)
def test_a_models_markdown_reads_as_the_page_does(output, markdown):
    assert "\n\n".join(content for _, content in read("markdown", output)) == markdown


def test_a_title_may_begin_with_a_number_sign():
    assert read("grounding", region("sub_title", "# of units")) == [("title", "## # of units")]


def test_a_cell_reads_the_same_in_both_forms():
    (table,) = parse("markdown", "<table>Title<tr><td>R&amp;D 2*3*4</td></tr></table>", SIZE)
    assert table.html == "<table><tr><td>Title</td></tr><tr><td>R&amp;D 2*3*4</td></tr></table>"
    assert table.markdown == "| Title |\n| --- |\n| R&D 2\\*3\\*4 |"
    (table,) = parse("markdown", "| **a** \\_ $x_1$ |\n|-|", SIZE)
    assert table.html == "<table><tr><th><strong>a</strong> _ $x_1$</th></tr></table>"


def test_an_item_after_another_block_is_not_indented_into_code():
    inner = f"<unordered_list>{element('text', 'b')}{element('list_item', 'c')}"
    output = f"<ordered_list>{element('list_item', '10. a')}{inner}"
    assert [content for _, content in read("doctags", output)] == ["10. a", "b", "- c"]


def test_boxes_are_scaled_back_from_the_size_that_the_model_saw():
    output = '[{"bbox": [28, 56, 140, 280], "category": "Picture"}]'
    assert parse("dots", output, (560, 1120), seen=(280, 560))[0].box == (56, 112, 280, 560)
