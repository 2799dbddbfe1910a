"""Text that the model left out, repeated or made up."""

import string

import pytest

from support.ocr import pages
from tests.ocr.checks import answers
from tests.ocr.checks.answers import answer, between, line, notice, otsl, piped, remapped, tag

LOST = [
    "The ferry company shipped 312 oak barrels to Lisbon in",
    "March and insured them without delay.",
]
TEXT = " ".join(LOST)
INVENTED = "Quarterly growth exceeded every forecast published by independent analysts abroad."
ROWS = [
    ["Port", "Cargo", "Count"],
    *(
        [port, "oak barrels", f"{at}7"]
        for at, port in enumerate(["Lisbon", "Bergen", "Kyoto", "Exeter"], 1)
    ),
]
SHIFTED = dict(zip(string.ascii_lowercase, string.ascii_lowercase[1:] + "a", strict=True))


def test_a_page_that_was_read_well_is_unchanged(read):
    found = read(notice(*LOST), answer(tag("text", 149, 180, TEXT)))
    assert (found.page.markdown, found.crops) == (between(TEXT), [])
    assert [(each.status, each.kind) for each in found.page.findings] == [("checked", "text_layer")]


@pytest.mark.parametrize("dropped", ["312 oak ", "The ferry ", " without delay.", LOST[0] + " "])
def test_words_go_back_into_their_sentence(read, dropped):
    found = read(notice(*LOST), answer(tag("text", 149, 180, TEXT.replace(dropped, ""))))
    assert (found.page.markdown, found.crops) == (between(TEXT), [])


def test_a_lost_paragraph_is_read_again_as_a_crop_and_that_is_checked_too(read):
    crop = tag("list_item", 10, 490, TEXT.replace("312", "812"))
    found = read(notice(*LOST), answer(), crop, include_blocks=True)
    assert (found.page.markdown, len(found.crops)) == (between(f"- {TEXT}"), 1)
    assert 290 < found.page.blocks[1].top_left_y < found.page.blocks[1].bottom_right_y < 370


@pytest.mark.parametrize(
    "crop", ["", tag("text", 10, 490, INVENTED), tag("text", 10, 490, LOST[0])]
)
def test_failing_that_it_comes_from_the_layer(read, crop):
    found = read(notice(*LOST), answer(), crop)
    assert (found.page.markdown, found.said("mended")) == (between(TEXT), {"missing_text"})


def test_a_model_without_boxes_is_checked_as_well(read):
    assert read(notice(*LOST), between(""), recipe="glm-ocr").page.markdown == between(TEXT)


def test_a_lost_column_follows_the_one_to_its_left(read):
    page, reply = pages.Page(answers.SIZE), ""
    for y, text in ((100, answers.OPENING), (200, answers.CLOSING)):
        page.paragraph(40, y, 180, text)
        reply += tag("text", y - 11, y + 35, text, right=230)
    page.paragraph(270, 100, 180, TEXT)
    assert read(page, reply).text.split("\n\n") == [answers.OPENING, answers.CLOSING, TEXT]


@pytest.mark.parametrize(
    "written", ["", tag("otsl", 150, 250, ""), tag("otsl", 150, 250, otsl(ROWS[:1]))]
)
def test_a_lost_table_comes_back_as_rows(read, written):
    page = notice()
    page.table(40, 150, ROWS)
    assert read(page, answer(written)).text.replace("\n\n|", "\n|").count("oak barrels | ") == 4
    if "fcel" not in written:
        assert read(page, answer(written)).page.markdown == between(piped(ROWS))


def test_cells_that_wrap_between_rules_are_one_row(read):
    page = notice()
    for y, (port, _, count) in zip(range(150, 300, 30), ROWS, strict=True):
        for x in (40, 140, 240):
            page.rectangle(x, y, 100, 30)
        for x, down, text in (
            (45, 12, port),
            (145, 12, "oak and"),
            (145, 25, "ash"),
            (245, 12, count),
        ):
            page.write(x, y + down, text, 10)
    rows = [[port, "oak and ash", count] for port, _, count in ROWS]
    assert read(page, answer(tag("otsl", 150, 300, ""))).page.markdown == between(piped(rows))


def test_a_row_lost_inside_a_table_is_kept_and_flagged_unless_a_crop_has_it(read):
    page = notice()
    page.table(40, 150, ROWS)
    reply = answer(tag("otsl", 150, 250, otsl([*ROWS[:2], *ROWS[3:]])))
    found = read(page, reply)
    assert ("Bergen oak barrels 27" in found.text, found.said("doubt")) == (True, {"table"})
    assert read(page, reply, tag("otsl", 5, 495, otsl(ROWS))).page.markdown == between(piped(ROWS))


def test_a_lost_footer_can_still_be_left_out(read):
    page = notice()
    page.write(230, 485, "Page 3 of 9")
    found = read(page, answer(), extract_footer=True).page
    assert (found.markdown, found.footer) == (between(""), "Page 3 of 9")


def test_other_words_in_a_paragraphs_place_are_replaced(read):
    found = read(notice(*LOST), answer(tag("text", 149, 180, INVENTED)))
    assert found.page.markdown == between(TEXT)


def test_text_made_up_on_bare_paper_is_flagged_but_not_on_a_picture(read):
    page, reply = notice(), answer(line(250, INVENTED))
    assert read(page, reply).said("doubt") == {"extra_text"}
    for x in range(40, 400):
        page.rectangle(x, 240 + x * 3 % 10, 1, 2, (0, 0, 0))
    assert read(page, reply).page.markdown == between(INVENTED)


def test_a_paragraph_stands_as_often_as_the_page_has_it(read):
    twice = answer(line(160, LOST[0]), line(175, LOST[0]))
    assert read(notice(LOST[0]), twice).page.markdown == between(LOST[0])
    assert read(notice(LOST[0], LOST[0]), twice).text.count(LOST[0]) == 2
    assert read(notice(LOST[0], LOST[0]), answer(line(160, LOST[0]))).text.count(LOST[0]) == 2


def test_a_page_that_ran_out_of_tokens_is_finished_from_the_layer(read):
    found = read(notice(*LOST), line(100, answers.OPENING), ending="length")
    assert (found.page.markdown, found.page.outcome) == (between(TEXT), "stop")
    assert "unfinished" in found.said("mended")


def test_a_layer_that_the_model_never_confirmed_is_flagged(read):
    found = read(notice(*LOST), "")
    assert (found.text, found.said("doubt")) == (between(TEXT), {"unconfirmed_text"})


def test_a_broken_font_map_neither_overrules_nor_reaches_the_reply(read):
    page = notice()
    for at, text in enumerate(LOST):
        page.write(40, 160 + 15 * at, text, font="sans")
    data = remapped(page, SHIFTED)
    assert read(data, answer(tag("text", 149, 180, TEXT))).page.markdown == between(TEXT)
    assert read(data, answer(), tag("text", 10, 490, TEXT)).page.markdown == between(TEXT)
    found = read(data, answer())
    assert (found.text, found.said("doubt")) == (between(""), {"missing_text"})


def test_a_redacted_word_is_not_put_back(read):
    page = notice(*LOST)
    page.rectangle(159, 150, 20, 14, (0, 0, 0))
    shown = TEXT.replace("312 ", "")
    for reply in (answer(), answer(tag("text", 149, 180, shown))):
        found = read(page, reply)
        assert found.page.markdown == between(shown)
        assert "312" not in found.page.model_dump_json(
            include={"findings": {"__all__": {"message"}}}
        )


def test_cells_of_one_letter_or_a_dash_are_not_lost(read):
    page = notice("Schedule B applies to them.")
    rows = [[port, mark, count] for (port, _, count), mark in zip(ROWS, "PYN-Y", strict=True)]
    page.table(40, 200, rows)
    found = read(page, answer(line(160, "Schedule applies to them.")))
    assert found.page.markdown == between(f"Schedule B applies to them.\n\n{piped(rows)}")


def test_a_formula_does_not_excuse_the_numbers_after_it(read):
    page = notice("x + y")
    page.table(40, 200, rows := [[f"{row}{column}" for column in "123"] for row in "4567"])
    assert piped(rows) in read(page, answer(line(160, "x + y", "formula"))).text
