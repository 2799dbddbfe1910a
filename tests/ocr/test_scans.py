"""Scans from the file to the reply's page, over granite-docling's recorded replies."""

import asyncio
import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from galley.server.core.errors import ApiError, invalid
from galley.server.core.images import from_pixels
from galley.server.documents import drawing, jobs
from galley.server.documents.geometry import Box
from galley.server.documents.pixels.page import turned
from support.ocr import pages, replay
from tests.documents.files import distance, ink

FILES = Path(__file__).with_name("scans")
RECORDED = json.loads((FILES / "granite-docling.json").read_text())
SIDEWAYS = FILES / "scan-sideways.pdf"
NOTICE = turned(drawing.draw(SIDEWAYS, 0, 144, 10**8).image, 1)
# The model passes over the title, even when the page is upright.
BODY = RECORDED["notice"]


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB")


@pytest.fixture
def read(tmp_path):
    def run(source, *replies, recipe="granite-docling"):
        """The model gives `replies` in turn, and all must be asked for."""
        if isinstance(source, Image.Image):
            source.save(tmp_path / "scan.png", compress_level=1)
            source = tmp_path / "scan.png"
        waiting, run.pictures = list(replies), []

        async def model(_body, _name, picture):
            run.pictures.append(from_pixels(picture))
            if isinstance(reply := waiting.pop(0), Exception):
                raise reply
            return {"choices": [{"finish_reason": "stop", "message": {"content": reply}}]}

        service = replay.service(recipe, model)
        page = asyncio.run(replay.first_page(service, source, include_blocks=True))
        assert not waiting
        return page

    return run


def said(page, status):
    return [found.kind for found in page.findings if found.status == status]


def corners(item):
    return Box(item.top_left_x, item.top_left_y, item.bottom_right_x, item.bottom_right_y)


def element(name, box, text=""):
    """`box` is in pixels of the notice."""
    places = (at * 500 // side for at, side in zip(box, NOTICE.size * 2, strict=True))
    return f"<{name}>{''.join(f'<loc_{at}>' for at in places)}{text}</{name}>"


TITLE = element("section_header_level_1", (120, 95, 430, 127), "Warehouse notice")
WHOLE = TITLE + BODY


def with_more(more, top):
    """The notice, with the top of another page further down."""
    image = NOTICE.copy()
    image.paste(more, (0, top))
    return image


@pytest.mark.parametrize("turns", [1, 2])
def test_a_turned_scan_reads_as_upright_with_boxes_where_a_viewer_shows_them(read, turns):
    upright = read(NOTICE, BODY, RECORDED["title"])
    shown = turned(NOTICE, -turns)
    page = read(SIDEWAYS if turns == 1 else shown, BODY, RECORDED["title"])
    assert distance(read.pictures[0], NOTICE) == 0
    assert (page.outcome, page.markdown) == ("stop", upright.markdown)
    assert page.markdown.startswith("## Warehouse notice\n\nThe north warehouse will close")
    assert (page.dimensions.width, page.dimensions.height) == shown.size
    assert (said(upright, "mended"), said(page, "mended")) == (
        ["unread_ink"],
        ["orientation", "unread_ink"],
    )
    for block, same in zip(page.blocks, upright.blocks, strict=True):
        assert ink(shown.crop(corners(block))) == pytest.approx(
            ink(NOTICE.crop(corners(same))), 0.05
        )
        assert ink(shown.crop(corners(block))) > 2000


def test_a_figure_is_cropped_from_the_turned_scan():
    (url,) = jobs.crop(jobs.PageRef(SIDEWAYS, 0, 144, 10**8), [box := Box(100, 80, 500, 140)])
    assert distance(opened(url), NOTICE.crop(box)) < 3


@pytest.mark.parametrize("name", ["blank-noise.jpg", "blank-showthrough.jpg"])
def test_a_blank_scan_is_empty_and_is_not_sent(read, name):
    page = read(FILES / name)
    assert (page.outcome, page.markdown, said(page, "checked")) == ("stop", "", ["blank"])


def test_a_damaged_scan_is_an_error(read):
    with pytest.raises(ApiError, match="picture in the PDF is damaged"):
        read(FILES / "scan-damaged.pdf")


def test_a_long_receipt_has_all_its_lines(read):
    """The model lists the prices after the items, and passes over that of the sugar."""
    page = read(FILES / "receipt-long.png", *RECORDED["receipt"], RECORDED["price"])
    items = (
        "Apples Bread Butter Carrots Cheese Coffee Eggs Flour Grapes Honey Jam Lemons Milk Noodles "
        "Oats Onions Pasta Pears Rice Salt Soap Sugar Tea Yogurt"
    )
    lines = [f"{item} {1 + 0.37 * at:.2f}" for at, item in enumerate(items.split())]
    assert page.markdown.split("\n\n") == ["CORNER SHOP", *lines, "TOTAL 126.12"]
    assert corners(page.blocks[-1]).bottom > 8000


def test_a_title_that_the_model_passed_over_is_read_by_itself(read):
    page = read(NOTICE, BODY, RECORDED["title"])
    assert (page.outcome, said(page, "mended")) == ("stop", ["unread_ink"])
    assert page.markdown.lstrip("# ").startswith("Warehouse notice\n\nThe north")
    assert corners(page.blocks[0]) == pytest.approx((120, 95, 430, 127), abs=15)


@pytest.mark.parametrize("again", ["", invalid("The image is too narrow.")])
def test_writing_that_cannot_be_read_is_in_doubt(read, again):
    page = read(NOTICE, BODY, again)
    (doubt,) = [found for found in page.findings if found.status == "doubt"]
    assert (page.outcome, doubt.kind) == ("doubt", "unread_ink")
    assert corners(doubt) == pytest.approx((120, 95, 430, 127), abs=25)
    assert page.markdown.startswith("The north")


def test_text_whose_box_is_too_small_is_not_written_twice(read):
    text = "Warehouse notice. The north warehouse will close for repairs."
    short = element("text", (115, 155, 780, 330), text)
    page = read(NOTICE, short, RECORDED["title"])
    assert (page.outcome, page.markdown) == ("stop", text)


def test_a_line_that_the_page_truly_repeats_is_written_twice(read):
    page = read(with_more(NOTICE.crop((0, 0, 600, 150)), 800), WHOLE, RECORDED["title"])
    assert (page.outcome, page.markdown.count("Warehouse notice")) == ("stop", 2)
    assert page.markdown.endswith("Warehouse notice")


def test_a_drawing_that_the_model_passed_over_becomes_a_figure(read):
    image = NOTICE.copy()
    ImageDraw.Draw(image).line([(300 + 25 * x, 900 + 200 * (x % 2)) for x in range(16)], "black", 4)
    page = read(image, WHOLE)
    assert (page.outcome, len(page.images)) == ("stop", 1)
    assert corners(page.images[0]) == pytest.approx((300, 900, 675, 1100), abs=30)


def test_text_where_there_is_no_ink_is_in_doubt(read):
    page = read(NOTICE, WHOLE + element("text", (100, 900, 900, 950), "Signed, the board"))
    assert said(page, "doubt") == ["invented_text"]


@pytest.mark.parametrize(
    ("reply", "recipe"),
    [(element("picture", (0, 0, *NOTICE.size)), "granite-docling"), ("7", "glm-ocr")],
    ids=["taken for a picture", "no boxes"],
)
def test_a_page_of_writing_that_gives_hardly_any_text_is_in_doubt(read, reply, recipe):
    assert said(read(NOTICE, reply, recipe=recipe), "doubt") == ["unread_ink"]


def test_an_empty_table_is_read_again_and_else_in_doubt(read):
    empty, cells = element("otsl", (115, 155, 780, 330)), "<fcel>north<fcel>48,250<nl>"
    page = read(NOTICE, TITLE + empty, element("otsl", (0, 0, *NOTICE.size), cells))
    assert page.outcome == "stop" and "| north | 48,250 |" in page.markdown
    page = read(NOTICE, TITLE + empty, empty)
    assert said(page, "doubt") == ["unread_ink", "empty_table"]
    assert [block.type for block in page.blocks] == ["title"]


def test_a_pdf_with_its_own_text_is_not_examined(tmp_path):
    (path := tmp_path / "page.pdf").write_bytes(pages.pdf([pages.prose(0)]))
    assert jobs.prepare(jobs.PageRef(path, 0, 144, 10**8), False).scan is None
