"""Pictures inside a PDF that PDFium cannot draw."""

import random
import zlib
from dataclasses import replace

import pytest

from galley.server.core.errors import ApiError
from galley.server.documents import jobs
from support.ocr import pages

GREY = pages.picture(pages.prose(0), 100).convert("L")
JPEG, FLATE = pages.saved(GREY, "JPEG"), zlib.compress(GREY.tobytes())
JUNK = random.Random(0).randbytes(2000)
DAMAGED = {
    "JPEG, junk": ("DCTDecode", JUNK),
    "JPEG, cut off": ("DCTDecode", JPEG[: len(JPEG) // 2]),
    "JPEG, junk in the middle": ("DCTDecode", JPEG[:30_000] + JUNK + JPEG[32_000:]),
    "Flate, cut off": ("FlateDecode", FLATE[: len(FLATE) // 2]),
    "JPEG 2000, junk": ("JPXDecode", JUNK),
    "JBIG2, junk": ("JBIG2Decode", JUNK),
}
SOUND = {
    "JPEG": ("DCTDecode", JPEG),
    "JPEG, progressive and padded": (
        "DCTDecode",
        pages.saved(GREY, "JPEG", progressive=True) + b"\0",
    ),
    "Flate, with a wrong checksum": ("FlateDecode", FLATE[:-4] + b"\0" * 4),
    "JPEG 2000": ("JPXDecode", pages.saved(GREY, "JPEG2000")),
}


@pytest.fixture
def prepare(tmp_path):
    def run(page, picture, place):
        """The picture stands in a form, which `place` moves and scales."""
        name, data = picture
        image = (
            f"<< /Subtype /Image /Width {GREY.width} /Height {GREY.height} /BitsPerComponent 8 "
            f"/ColorSpace /DeviceGray /Filter /{name} /Length {len(data)} >>\n"
            f"stream\n{data.decode('latin-1')}\nendstream"
        )
        form = (
            "<< /Subtype /Form /BBox [0 0 1 1] /Resources << /XObject << /I 3 0 R >> >> "
            "/Length 5 >>\nstream\n/I Do\nendstream"
        )
        page = replace(page, commands=[*page.commands, f"q {place} cm /F Do Q"])
        page.resources = "/XObject << /F 4 0 R >>"
        (path := tmp_path / "page").write_bytes(pages.pdf([page], extra=[image, form]))
        return jobs.prepare(jobs.PageRef(path, 0, 144, 10**8), False)

    return run


def doubts(prepared):
    return [(found.kind, found.box) for found in prepared.findings if found.status == "doubt"]


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_picture_is_in_doubt_where_it_lies(prepare, name):
    prepared = prepare(pages.prose(1, paragraphs=2), DAMAGED[name], "400 0 0 400 100 42")
    assert doubts(prepared) == [("undrawn_picture", pytest.approx((200, 800, 1000, 1600), abs=2))]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_picture_is_not(prepare, name):
    assert doubts(prepare(pages.Page(), SOUND[name], "595 0 0 842 0 0")) == []


def test_a_scan_of_which_nothing_is_drawn_is_an_error(prepare):
    with pytest.raises(ApiError, match="picture in the PDF is damaged"):
        prepare(pages.Page(), DAMAGED["JPEG, junk"], "595 0 0 842 0 0")
