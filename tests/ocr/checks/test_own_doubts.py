import pytest

from tests.ocr.checks.answers import between, notice


@pytest.mark.parametrize(("upright", "doubts"), [(True, set()), (False, {"orientation"})])
def test_a_page_that_olmocr_calls_sideways_is_in_doubt(read, upright, doubts):
    reply = f"---\nis_rotation_valid: {upright}\n---\n{between('')}"
    found = read(notice(), reply, recipe="olmocr-2")
    assert (found.text, found.said("doubt")) == (between(""), doubts)
