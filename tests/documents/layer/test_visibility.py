"""The layer holds what a reader sees, where a reader sees it."""

import pytest

from galley.server.documents import drawing
from support.ocr import pages
from tests.documents.files import ink

SECRET = "BT /serif 12 Tf 20 50 Td (secret 4711) Tj ET"
CHINESE = "BT /song 12 Tf 20 50 Td <4ed35e93> Tj ET"
SONG = (
    "/song << /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H "
    "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light "
    "/CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 0 >> >>] >>"
)
PICTURE = "q 100 0 0 20 15 45 cm BI /W 2 /H 2 /BPC 8 /CS /G /F /AHx ID 00ffff00> EI Q"
HIDING = {
    "invisible": "q 3 Tr {} Q",
    "white": "q 1 g {} Q",
    "nearly white": "q 0.97 g {} Q",
    "black box": "{} 15 45 100 20 re f",
    "black on black": "15 45 100 20 re f {}",
    "white box": "{} q 1 g 15 45 100 20 re f Q",
    "picture": "{} " + PICTURE,
    "clipped": "q 0 0 5 5 re W n {} Q",
    "off the page": "q 1 0 0 1 400 0 cm {} Q",
    "tiny": "q 0.05 0 0 0.05 0 0 cm {} Q",
    "white on other text": "q 1 g 1 0 0 1 0 30 cm {} Q",
}


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    # A font of the same name and the next one's opening, so that `pdf` writes both.
    fonts = pages.FONTS | {"sans": f"Helvetica >> {SONG} /unused << /BaseFont /Helvetica"}
    monkeypatch.setattr(pages, "FONTS", fonts)

    def drawn(commands, entries="", **options):
        page = pages.Page((200, 100), entries=entries)
        page.write(20, 20, "Shown words here", 12)
        page.commands.append(commands)
        (path := tmp_path / "page.pdf").write_bytes(pages.pdf([page], **options))
        return drawing.draw(path, 0, 144, 10**7, layer=True)

    return drawn


@pytest.mark.parametrize(("text", "shown"), [(SECRET, "secret 4711"), (CHINESE, "仓库")])
@pytest.mark.parametrize("way", HIDING)
def test_text_that_does_not_show_is_kept_apart(drawn, way, text, shown):
    assert drawn(text).layer.text == f"Shown words here\n{shown}"
    assert drawn(HIDING[way].format(text)).layer.text == "Shown words here"


def test_hidden_text_is_there_for_drafts(drawn):
    assert drawn(HIDING["invisible"].format(SECRET)).layer.hidden == "secret 4711"


def test_text_that_was_whited_out_and_typed_over_is_gone(drawn):
    again = SECRET.replace("secret 4711", "public 4712")
    layer = drawn(HIDING["white box"].format(SECRET) + f" {again}").layer
    assert layer.text == "Shown words here\npublic 4712"


def test_a_word_that_is_partly_covered_is_hidden_whole(drawn):
    assert drawn(f"{SECRET} 63 45 30 20 re f").layer.text == "Shown words here\nsecret"


def test_an_annotation_can_cover_text(drawn):
    box = "/Annots [<< /Subtype /Square /Rect [15 45 115 65] /IC [0 0 0] /C [0 0 0] >>]"
    assert drawn(SECRET, box).layer.text == "Shown words here"


@pytest.mark.parametrize(
    "commands", [f"15 45 100 20 re f 1 g {SECRET}", f"{SECRET} 1 0 0 1 0.3 0 cm {SECRET}"]
)
def test_white_on_black_shows_and_double_print_counts_once(drawn, commands):
    assert drawn(commands).layer.text == "Shown words here\nsecret 4711"


@pytest.mark.parametrize("entries", ["", "/Rotate 90", "/Rotate 180 /CropBox [10 20 190 100]"])
def test_the_boxes_hold_all_of_the_pages_ink(drawn, entries):
    page = drawn(SECRET, entries)
    assert ink(page.image) > 300
    assert len(page.layer.words) == 5
    for word in page.layer.words:
        assert word.box.height == 24
        page.image.paste("white", word.box)
    assert ink(page.image) < 10
