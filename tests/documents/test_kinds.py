"""Each kind of file is told by its bytes, and the newer image formats draw as a viewer shows."""

import io
import zipfile

import pillow_heif
import pytest
from PIL import ExifTags, Image

from galley.server.core.errors import ApiError
from galley.server.documents import drawing, kinds
from support.ocr.pages import pdf, picture, saved
from tests.documents.files import card, distance

pillow_heif.register_heif_opener()

CLEAN = picture(card())
PIXELS = 80_000_000
NEWER = {
    "HEIC": ("HEIF", {"quality": 90, "enc_params": {"preset": "ultrafast"}}),
    "AVIF": ("AVIF", {"quality": 90, "speed": 10}),
    "JP2": ("JPEG2000", {}),
    "a bare JPEG 2000 stream": ("JPEG2000", {"no_jp2": True}),
}


def encoded(name, image=CLEAN, **more):
    image_format, options = NEWER[name]
    return saved(image, image_format, **options, **more)


@pytest.fixture
def drawn(tmp_path):
    def draw(data, max_pixels=PIXELS):
        (path := tmp_path / "document").write_bytes(data)
        (frame,) = drawing.list_pages(path, max_pixels)
        return drawing.draw(path, frame, 144, max_pixels).image

    return draw


@pytest.mark.parametrize("name", NEWER)
def test_a_newer_format_is_read_within_the_limits(drawn, name):
    data = encoded(name)
    assert distance(drawn(data), CLEAN) < 1
    with pytest.raises(ApiError, match="pixels, over the limit"):
        drawn(data, max_pixels=1000)
    with pytest.raises(ApiError, match="cut off or damaged"):
        drawn(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("name", ["HEIC", "AVIF"])
def test_a_photo_taken_sideways_is_turned_once(drawn, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(name, CLEAN.rotate(90, expand=True), exif=exif.tobytes())
    assert distance(drawn(data), CLEAN) < 1


def test_the_primary_picture_of_a_burst_is_read(drawn):
    data = encoded("HEIC", CLEAN.rotate(180), save_all=True, append_images=[CLEAN], primary_index=1)
    assert distance(drawn(data), CLEAN) < 1


def test_text_that_begins_like_an_image_is_none():
    assert kinds.kind_of(b"BMW service record, 12 March\n") is None


def test_a_zip_that_holds_a_pdf_is_no_pdf():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("report.pdf", pdf([card()]))
    assert kinds.kind_of(buffer.getvalue()) == "zip"
