"""Long and large pages, as the job that prepares a page cuts them."""

import numpy as np
import pytest

from galley.server.core.errors import ApiError
from galley.server.documents import jobs
from support.ocr import pages

WORDS = "The harbour master counted 480 copper valves in Lisbon before dawn. "


@pytest.fixture
def prepare(tmp_path):
    def run(page, as_scan=False):
        data = pages.saved(pages.picture(page), "PNG") if as_scan else pages.pdf([page])
        (path := tmp_path / "page").write_bytes(data)
        return jobs.prepare(jobs.PageRef(path, 0, 144, 10**8), False)

    return run


def filled(size, columns=1, points=9):
    page, width = pages.Page(size), size[0] // columns
    for column in range(columns):
        y = 30
        while y < size[1] - 120:
            y = page.paragraph(20 + column * width, y, width - 50, WORDS * 3, points)
    return page


def assert_whole(page, parts):
    """All ink is in exactly one part, and no cut touches any."""
    ink = np.asarray(pages.picture(page).convert("L")) < 128
    times = np.zeros(ink.shape, np.uint8)
    for box, _ in parts:
        times[box.top + 1 : box.bottom - 1, box.left + 1 : box.right - 1] += 1
    assert (times[ink] == 1).all()


@pytest.mark.parametrize("as_scan", [False, True])
def test_a_long_strip_is_cut_between_its_lines(prepare, as_scan):
    prepared = prepare(page := filled((280, 3000)), as_scan)
    assert_whole(page, prepared.parts)
    tops = [box.top for box, _ in prepared.parts]
    assert tops == sorted(tops)
    assert all(box.width == 560 and box.height < 4 * 560 for box, _ in prepared.parts)
    assert "doubt" not in [finding.status for finding in prepared.findings]


@pytest.mark.full
def test_a_broadsheet_is_read_column_by_column(prepare):
    prepared = prepare(page := filled((1200, 1900), columns=4, points=7))
    assert_whole(page, prepared.parts)
    corners = [(box.left, box.top) for box, _ in prepared.parts]
    assert corners == sorted(corners)
    assert min(len(set(sides)) for sides in zip(*corners, strict=True)) >= 2


@pytest.mark.full
@pytest.mark.parametrize(
    "page",
    [filled((1600, 2200), points=40), filled((842, 1191), 3), filled((595, 842), 2, points=6)],
    ids=["a poster in large letters", "A3", "small print"],
)
def test_a_page_whose_letters_a_model_can_see_is_left_whole(prepare, page):
    assert len(prepare(page, as_scan=True).parts) == 1


def test_blank_parts_are_left_out(prepare):
    page = pages.Page((280, 4000))
    page.paragraph(20, 40, 230, WORDS * 3)
    (part,) = prepare(page).parts
    assert part.box.top == 0 and part.box.height < 2500


def test_a_cut_through_print_is_in_doubt(prepare):
    page = pages.Page((2400, 200))
    for row in range(18):
        page.write(10 + row, 12 + 10 * row, WORDS * 10, 8)
    doubts = [found for found in prepare(page).findings if found.status == "doubt"]
    assert doubts and all(found.kind == "parts" and found.box.width < 60 for found in doubts)


def test_too_many_parts_are_refused(prepare, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_PARTS", 2)
    with pytest.raises(ApiError, match="split it") as refusal:
        prepare(filled((280, 3000)))
    assert refusal.value.status == 413
