"""Where the model and the layer differ in the same place."""

import pytest

from tests.ocr.checks.answers import answer, between, line, notice, otsl, piped, remapped, tag

SENTENCE = "The docket lists {} for the second quarter of the year."
ROWS = [["Port", "Count", "Price"], ["Lisbon", "120", "4.50"], ["Bergen", "75", "12.00"]]


@pytest.mark.parametrize(
    ("printed", "written"),
    [
        ("FAA-2020-0686", "FAA-20200686"),
        ("737-9", "7379"),
        ("1,250.00", "1,260.00"),
        ("1,250.00", "1.250,00"),
        ("500", "1,500"),
        ("7", "1"),
        ("0.5", "0 . 5"),
        ("-12", "12"),
        ("12", "-12"),
        (".5", "5"),
        ("$40", "40"),
        ("(300)", "300"),
        ("15%", "15"),
        ("A1O4", "A104"),
        ("900 and 100", "100 and 900"),
        ("cost_centre_id", "cost-centre-id"),
        ("pay@example.com", "pav@example.com"),
    ],
)
@pytest.mark.parametrize("recipe", ["granite-docling", "glm-ocr"])
def test_the_layer_wins_on_numbers_and_identifiers(read, printed, written, recipe):
    wrong = SENTENCE.format(written)
    reply = answer(line(160, wrong)) if recipe == "granite-docling" else between(wrong)
    found = read(notice(SENTENCE.format(printed)), reply, recipe=recipe)
    assert found.page.markdown == between(SENTENCE.format(printed))
    assert found.said("mended") == {"number"}


@pytest.mark.parametrize(
    ("printed", "written"),
    [
        ("1990\x961995", "1990-1995"),
        ("10th", "10 th"),
        ("x2 + y2", "$x^2 + y^2$"),
        ("H2O", "H$_{2}$O"),
    ],
)
def test_another_way_to_write_the_same_is_left_alone(read, printed, written):
    found = read(notice(SENTENCE.format(printed)), answer(line(160, SENTENCE.format(written))))
    assert (found.page.markdown, found.said("mended")) == (between(SENTENCE.format(written)), set())


def test_a_number_that_a_line_breaks_keeps_its_hyphen(read):
    page = notice("The council filed it under the docket FAA-2020-", "0686 in March of that year.")
    text = "The council filed it under the docket FAA-2020{}0686 in March of that year."
    assert read(page, answer(tag("text", 149, 180, text.format("")))).text == between(
        text.format("-")
    )


def test_a_footnotes_mark_does_not_join_the_number_before_it(read):
    page = notice()
    page.commands.append(
        "BT /serif 11 Tf 40 340 Td (It rose in 2019) Tj /serif 7 Tf 4 Ts (3) Tj 0 Ts ET"
    )
    assert read(page, answer(line(160, "It rose in 2019"))).text == between("It rose in 2019 3")


@pytest.mark.parametrize("cell", ["72", ""])
def test_a_cell_is_mended_in_every_form_of_its_table(read, cell):
    page = notice()
    page.table(40, 150, ROWS)
    reply = answer(tag("otsl", 150, 210, otsl([*ROWS[:2], ["Bergen", cell, "12.00"]])))
    assert read(page, reply).page.markdown == between(piped(ROWS))
    (table,) = read(page, reply, table_format="html").page.tables
    assert "<td>Bergen</td><td>75</td><td>12.00</td>" in table.content


def test_a_number_that_the_page_lacks_puts_it_in_doubt(read):
    found = read(notice(SENTENCE.format("fees")), answer(line(160, SENTENCE.format("40 fees"))))
    assert (found.page.finish_reason, found.page.outcome) == ("error", "doubt")
    assert found.page.markdown.endswith(
        "<!-- truncated: doubt: The model wrote 40, which the file's own text lacks there. -->"
    )
    (doubt,) = (each for each in found.page.findings if each.status == "doubt")
    assert doubt.top_left_y < 320 < doubt.bottom_right_y < 340


def test_digits_with_a_wrong_map_do_not_overrule_the_picture(read):
    page, text = (
        notice(),
        "The docket lists 170 crates, 275 jars and 17 maps for the second quarter.",
    )
    page.write(40, 160, text, font="sans")
    found = read(remapped(page, {"7": "4"}), answer(line(160, text)))
    assert (found.text, found.said("doubt")) == (between(text), {"number"})


def test_a_ligature_mapped_to_a_digit_is_no_identifier(read):
    page, text = notice(), "The docket lists the injury for the second quarter."
    page.write(40, 160, text, font="sans")
    assert read(remapped(page, {"j": "5"}), answer(line(160, text))).page.markdown == between(text)


def test_a_number_in_the_wrong_column_is_flagged(read):
    page, last = notice(), ["Exeter", "48", "7.25"]
    page.table(40, 150, rows := [*ROWS, ["Kyoto", "31", ""], last])
    assert read(page, answer(tag("otsl", 150, 250, otsl(rows)))).page.outcome == "stop"
    found = read(page, answer(tag("otsl", 150, 250, otsl([*ROWS, ["Kyoto", "", "31"], last]))))
    assert found.said("doubt") == {"table"}


def test_a_number_in_the_wrong_row_is_flagged(read):
    page = notice()
    page.table(40, 150, [*ROWS, ["Kyoto", "31", ""], ["Exeter", "48", "7.25"]])
    wrong = [*ROWS, ["Kyoto", "31", "7.25"], ["Exeter", "48", ""]]
    assert read(page, answer(tag("otsl", 150, 250, otsl(wrong)))).said("doubt") == {"table"}
