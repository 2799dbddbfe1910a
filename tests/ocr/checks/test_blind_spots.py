"""The guide lists these as errors that nothing flags. One that is caught must leave that list."""

import pytest

from tests.ocr.checks.answers import answer, between, line, notice, remapped, tag

ONE, OTHER = "The ferry company shipped 312 oak barrels.", "It insured them, without delay."
WRONG = {
    "order": [line(175, OTHER), line(160, ONE)],
    "punctuation": [line(160, ONE), line(175, OTHER.replace(",", ";"))],
    "a few words added": [line(160, ONE), line(175, OTHER.replace("It", "It never"))],
    "a formula": [line(160, ONE.replace("312", "$3_{13}$")), line(175, OTHER)],
}


@pytest.mark.parametrize("way", WRONG)
def test_the_page_is_wrong_but_not_flagged(read, way):
    found = read(notice(ONE, OTHER), answer(*WRONG[way]))
    assert found.text != between(f"{ONE}\n\n{OTHER}")
    assert found.page.outcome == "stop"


def test_a_single_digit_with_a_wrong_map_overrules_the_model(read):
    page = notice()
    page.write(40, 160, ONE, font="sans")
    found = read(remapped(page, {"3": "8"}), answer(tag("text", 149, 164, ONE)))
    assert found.page.markdown == between(ONE.replace("312", "812"))
