"""Links, strikes, notes and form values, and that none makes the Markdown unsafe."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from support.ocr import pages
from tests.ocr.checks.answers import annotated, answer, between, line, notice, otsl, remapped, tag

VIEWER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
TEXT = "Cancelled orders are kept on file."
OVER_FIRST_WORD = "/Rect [38 336 85 350]"
FORM = "/AcroForm << /Fields [{}] /NeedAppearances true /DA (/Helv 10 Tf 0 g) >>"
PIECES = [
    "<script>",
    "<img src=x>",
    "](javascript:a1)",
    "![",
    "[",
    "]",
    "(",
    "`",
    "*",
    "$",
    "|",
    "\\",
    "!",
    "7",
    "word",
    " ",
]
HOSTILE = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


def link(target):
    return f"/Subtype /Link {OVER_FIRST_WORD} /A << /S /URI /URI ({target}) >>"


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        ("https://example.com/a (b)", "[Cancelled](https://example.com/a%20%28b%29)"),
        ("mailto:clerk@example.com", "[Cancelled](mailto:clerk@example.com)"),
        ("javascript:alert(1)", "Cancelled"),
        ("file:///C:/orders.doc", "Cancelled"),
    ],
)
def test_only_safe_targets_become_links(read, target, shown):
    found = read(annotated(notice(TEXT), link(target)), answer(line(160, TEXT)))
    assert found.page.markdown == between(TEXT.replace("Cancelled", shown))


def test_a_link_and_a_strike_in_a_cell_are_in_both_forms_of_the_table(read):
    page, rows = notice(), [["Cancelled", "900"], ["Open", "750"]]
    page.table(35, 146, rows)
    page.rectangle(154, 156.5, 19, 0.7, (0, 0, 0))
    data, reply = (
        annotated(page, link("https://a.example")),
        answer(tag("otsl", 146, 186, otsl(rows))),
    )
    assert "| [Cancelled](https://a.example) | <del>900</del> |" in read(data, reply).text
    html = read(data, reply, table_format="html").page.tables[0].content
    assert '<td><a href="https://a.example">Cancelled</a></td><td><del>900</del></td>' in html


@pytest.mark.parametrize(
    ("x", "y", "width", "is_struck"),
    [(39, 156.5, 46, True), (39, 161.5, 46, False), (0, 156.5, 500, False)],
)
def test_a_line_through_a_word_is_a_strike_but_an_underline_or_a_rule_is_not(
    read, x, y, width, is_struck
):
    page = notice(TEXT)
    page.rectangle(x, y, width, 0.7, (1, 0, 0))
    expected = TEXT.replace("Cancelled", "~~Cancelled~~") if is_struck else TEXT
    assert read(page, answer(line(160, TEXT))).page.markdown == between(expected)


def test_a_reviewers_strike_counts_too(read):
    mark = f"/Subtype /StrikeOut {OVER_FIRST_WORD} /QuadPoints [39 349 85 349 39 337 85 337]"
    assert (
        "~~Cancelled~~ orders" in read(annotated(notice(TEXT), mark), answer(line(160, TEXT))).text
    )


def test_hidden_notes_and_fields_and_passwords_stay_out(read):
    field = (
        "/Subtype /Widget /FT /Tx /DA (/Helv 10 Tf 0 g) /T ({0}) /V ({0}) /Rect [{1} 336 {2} 352]"
    )
    data = annotated(
        notice("Name:"),
        field.format("Ledger", 80, 160),
        field.format("hidden", 170, 250) + " /F 2",
        field.format("password", 260, 340) + " /Ff 8192",
        "/Subtype /Text /Rect [400 300 420 320] /Contents (unseen) /F 2",
        catalog=FORM,
    )
    assert read(data, answer(line(160, "Name:"))).page.markdown == between("Name: Ledger")


def test_bookmarks_give_the_levels_of_headings(read):
    page = notice("Harbour", "Valves")
    marks = ["<< /First 4 0 R >>", "<< /Title (Harbour) /First 5 0 R >>", "<< /Title (Valves) >>"]
    data = pages.pdf([page], catalog="/Outlines 3 0 R", extra=marks)
    reply = answer(*(line(y, text, "title") for y, text in ((160, "Harbour"), (175, "Valves"))))
    assert read(data, reply).text == between("## Harbour\n\n### Valves")


def test_no_text_of_the_file_becomes_a_script_a_link_or_an_image(read):
    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(HOSTILE, HOSTILE, st.sampled_from(["text", "code", "otsl", "lost"]))
    def holds(printed, written, kind):
        page = notice(f"Cancelled orders {printed} are kept on file.")
        text = f"!Cancelled orders {written} are kept on file."
        note = f"/Subtype /Text /Rect [400 300 420 320] /Contents <{printed.encode().hex()}>"
        middle = "" if kind == "lost" else line(160, "<fcel>" * (kind == "otsl") + text, kind)
        found = read(annotated(page, link("https://a.example"), note), answer(middle))
        shown = VIEWER.render(found.page.markdown)
        assert not re.search("<(script|img)", shown)
        assert set(re.findall('href="(.*?)"', shown)) <= {"https://a.example"}
        assert (
            "javascript" not in "".join(re.findall(r"(?<!\\)\]\(\w+", found.text)) or kind == "code"
        )

    holds()


def test_a_value_that_the_form_formats_stays_as_it_is_shown(read):
    field = (
        "/Subtype /Widget /FT /Tx /DA (/Helv 10 Tf 0 g) /T (a) /V (1200.5) /Rect [80 336 160 352]"
    )
    formatted = f"{field} /AA << /F << /S /JavaScript /JS (AFNumber_Format) >> >>"
    data = annotated(notice("Fee:"), formatted, catalog=FORM)
    assert read(data, answer(line(160, "Fee: $1,200.50"))).text == between("Fee: $1,200.50")
    assert read(data, answer(line(160, "Fee:"))).text == between("Fee: 1200.5")


def test_a_box_printed_as_a_character_keeps_its_state(read):
    page = notice()
    page.write(40, 160, "~ Paid leave", font="sans")
    found = read(remapped(page, {"~": "☑"}), answer(line(160, "Paid leave", "checkbox_unselected")))
    assert found.page.markdown == between("- [x] Paid leave")
