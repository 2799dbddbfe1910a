"""What the model is shown for each way of saving a page, and what is refused."""

import base64
import io
import random
import struct
import zlib
from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from galley.server.core.errors import ApiError
from galley.server.core.images import from_pixels
from galley.server.documents import drawing, jobs
from galley.server.documents.geometry import Box
from support.ocr import pages
from support.ocr.pages import pdf, picture, saved
from tests.documents import files
from tests.documents.files import card, distance, ink

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged files.

PIXELS = 80_000_000
CLEAN = picture(card())
VARIANTS = files.image_variants(CLEAN)


@pytest.fixture
def stored(tmp_path):
    def store(data):
        path = tmp_path / f"document-{zlib.crc32(data)}"
        path.write_bytes(data)
        return path

    return store


@pytest.fixture
def shown(stored):
    """The pixels of each page as they reach the engine; None for a page that is not sent."""

    def show(data, max_pixels=PIXELS):
        path = stored(data)
        frames = drawing.list_pages(path, max_pixels)
        sources = [jobs.PageRef(path, frame, 144, max_pixels) for frame in frames]
        return [sent(source) for source in sources]

    return show


def sent(source):
    parts = jobs.prepare(source, False).parts
    return from_pixels(parts[0].pixels) if parts else None


def opened(url):
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert image.mode in ("RGB", "L")
    assert image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return image.convert("RGB")


@pytest.mark.parametrize("name", VARIANTS)
def test_an_image_reads_the_same_however_it_was_saved(shown, name):
    (page,) = shown(VARIANTS[name])
    lossy = any(word in name.upper() for word in ("JPEG", "WEBP", "LAB"))
    expected = CLEAN.point(lambda shade: 255 * (shade > 127)) if "bilevel" in name else CLEAN
    assert distance(page, expected) < (2 if lossy else 0.5)


def test_a_standard_fax_gets_square_pixels(shown):
    squeezed = CLEAN.resize((CLEAN.width, CLEAN.height // 2)).convert("L")
    (page,) = shown(saved(squeezed, "TIFF", dpi=(204, 98)))
    assert distance(page, CLEAN) < 3


def test_each_frame_of_a_tiff_is_a_page_with_its_own_size_and_mode(shown):
    frames = [CLEAN, picture(card("Two", (120, 200))).convert("L"), CLEAN.convert("CMYK")]
    for page, frame in zip(shown(files.tiff(frames)), frames, strict=True):
        assert distance(page, frame.convert("RGB")) == 0


def test_the_thumbnail_in_a_tiff_is_no_page(shown):
    thumbnail = CLEAN.resize((30, 20))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert [page.size for page in shown(files.tiff([CLEAN, thumbnail, CLEAN]))] == [CLEAN.size] * 2


PDFS = {
    "plain": pdf([card()]),
    "mail headers before it": b"Content-Type: application/pdf\r\n\r\n" + pdf([card()]),
    "padding after it": pdf([card()]) + b"\0" * 5000,
    "wrong offsets": pdf([card()]).replace(b"1 0 obj", b"% edited by hand\n1 0 obj"),
    "no copying allowed": files.encrypted(card(), b""),
    **{
        f"turned by {angle}": pdf([replace(card(), entries=f"/Rotate {angle}")])
        for angle in (90, 180, 270, -90)
    },
    "written sideways": pdf([pages.Page((100, 150), ["0 1 -1 0 100 0 cm", *card().commands])]),
    "written sideways and turned upright": pdf(
        [pages.Page((100, 150), ["0 1 -1 0 100 0 cm", *card().commands], entries="/Rotate 90")]
    ),
    "cropped": pdf([pages.Page((400, 400), card().commands, entries="/CropBox [0 0 150 100]")]),
    **{f"scan, {mode}": files.scan(CLEAN.convert(mode)) for mode in ("RGB", "L", "CMYK", "RGBA")},
}


@pytest.mark.parametrize("name", PDFS)
def test_a_pdf_reads_the_same_however_it_was_saved(shown, name):
    (page,) = shown(PDFS[name])
    assert distance(page, CLEAN) < (8 if "CMYK" in name else 2)  # Printed black is dark grey.


def test_a4_is_drawn_at_the_recipes_resolution(shown):
    assert shown(pdf([pages.prose(0)]))[0].size == (1191, 1684)


def test_text_turns_a_page_with_a_logo_but_a_stamp_does_not_turn_a_scan(stored):
    image = "q 50 0 0 50 10 10 cm BI /W 1 /H 1 /BPC 8 /CS /G ID 0 EI Q"
    letter = replace(pages.prose(0), entries="/Rotate 90")
    stamp = replace(card(), entries="/Rotate 90")
    for page in (letter, stamp):
        page.commands.append(image)
    drawn = [drawing.draw(stored(pdf([letter, stamp])), at, 144, PIXELS) for at in (0, 1)]
    assert [page.image.size for page in drawn] == [(1191, 1684), (200, 300)]


@pytest.mark.parametrize("appearance", [True, False])
def test_what_was_typed_into_a_form_is_drawn(shown, appearance):
    assert shown(files.form("", appearance)) == [None]
    assert ink(shown(files.form("Invoice 4711", appearance))[0]) > 500


def test_a_blank_page_is_not_sent(shown):
    assert [page is None for page in shown(pdf([pages.Page(), card()]))] == [True, False]
    assert shown(saved(Image.new("RGBA", (1, 1)), "PNG")) == [None]


def test_a_poster_is_drawn_at_a_lower_resolution(stored):
    source = jobs.PageRef(stored(pdf([card()])), 0, 144, 20_000)
    geometry = jobs.prepare(source, False).geometry
    assert geometry == jobs.Geometry((171, 114), dpi=82, quarter_turns=0)


def test_a_page_for_chat_is_squeezed_into_the_limit_on_an_images_bytes(stored):
    noise = Image.frombytes("RGB", (300, 200), random.Random(0).randbytes(180_000))
    noise.paste(CLEAN.crop((0, 0, 300, 80)))
    source = jobs.PageRef(stored(saved(noise, "PNG")), 0, 144, PIXELS)
    assert len(base64.b64decode(jobs.render(source, 50_000).partition(",")[2])) <= 50_000
    assert sent(source).tobytes() == noise.tobytes()


def test_a_figure_is_cropped_from_the_upright_page(stored):
    source = jobs.PageRef(stored(PDFS["turned by 90"]), 0, 144, PIXELS)
    (url,) = jobs.crop(source, [box := Box(10, 90, 210, 170)])
    assert url.startswith("data:image/jpeg;base64,")
    assert distance(opened(url), CLEAN.crop(box)) < 2


def test_a_page_that_names_figures_without_end_gets_a_bounded_reply(stored):
    source = jobs.PageRef(stored(PDFS["plain"]), 0, 144, PIXELS)
    crops = jobs.crop(source, [Box(0, 0, *CLEAN.size)] * 100)
    assert [crop is not None for crop in crops] == [True] * 4 + [False] * 96


@pytest.mark.parametrize(
    "data",
    [
        pdf([card("One"), replace(card("Two"), entries="/Rotate 90")]),
        files.encrypted(card(), b""),
        files.form("Invoice 4711", appearance=True),
        files.form("Invoice 4711", appearance=False),
        files.tiff([CLEAN, CLEAN.convert("CMYK").rotate(180)]),
        VARIANTS["JPEG, orientation 6"],
    ],
    ids=["PDF", "no copying", "form", "form without appearance", "TIFF", "JPEG"],
)
def test_an_excerpt_is_drawn_as_its_page_is(stored, shown, data):
    for frame, page in enumerate(shown(data)):
        (alone,) = shown(drawing.excerpt(stored(data), frame, PIXELS))
        assert distance(alone, page) == 0


def test_an_excerpt_leaves_the_other_pages_behind(stored):
    rng = random.Random(0)
    noise = [Image.frombytes("L", (200, 200), rng.randbytes(40_000)) for _ in range(10)]
    data = files.scan(noise[0], save_all=True, append_images=noise[1:])
    assert len(drawing.excerpt(stored(data), 4, PIXELS)) < len(data) / 8


def png_that_claims(width, height):
    data = saved(CLEAN, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def halved(data):
    return data[: len(data) // 2]


XFA = "/NeedsRendering true /AcroForm << /Fields [] /XFA [] >>"
REFUSED = {
    "empty": (b"", 400, "empty"),
    "a login page": (b"<!DOCTYPE html><html>", 400, "begins with b'<!DOCTYPE html>"),
    "Word": (b"PK\3\4" + b"\0" * 99, 400, "export the document as a PDF"),
    "old Word": (b"\xd0\xcf\x11\xe0" + b"\0" * 99, 400, "save the document as DOCX"),
    "video": (b"\0\0\0\x18ftypmp42" + b"\0" * 99, 400, "Video"),
    "password": (files.encrypted(card(), b"secret"), 400, "encrypted"),
    "dynamic form": (pdf([card()], catalog=XFA), 400, "XFA"),
    "no pages": (pdf([]), 400, "no pages"),
    "cut PDF": (halved(pdf([card()] * 3)), 400, "cut off"),
    "cut PDF, padded": (halved(pdf([card()] * 3)) + b"\0" * 999, 400, "cut off"),
    "PDF cut in an update": (pdf([card()]) + b"9 0 obj\n<< /Length", 400, "cut off"),
    **{
        f"cut {kind}": (halved(saved(CLEAN, kind)), 400, "cut off")
        for kind in ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP")
    },
    "TIFF cut in a later page": (files.tiff([CLEAN] * 3)[:-5000], 400, "cut off at page 2"),
    "LZW TIFF cut": (halved(files.tiff([CLEAN] * 3, compression="tiff_lzw")), 400, "cut off"),
    "large image": (png_that_claims(9000, 9000), 413, "9000x9000 pixels"),
    "vast image": (png_that_claims(90_000, 90_000), 413, "too many pixels"),
    "vast page": (pdf([card(size=(14_400, 14_400))]), 413, "200x200 inches"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(shown, name):
    data, status, cause = REFUSED[name]
    with pytest.raises(ApiError, match=cause) as refusal:
        shown(data)
    assert (refusal.value.status, refusal.value.param) == (status, "document")


@pytest.mark.parametrize(
    "data",
    [pdf([card(), card("Two")]), files.tiff([CLEAN, CLEAN.rotate(180)], compression="tiff_lzw")],
    ids=["PDF", "TIFF"],
)
def test_a_file_cut_anywhere_is_refused_or_read_whole(shown, data):
    whole = shown(data)
    for end in [*range(0, len(data), len(data) // 60), *range(len(data) - 200, len(data), 7)]:
        try:
            read = shown(data[:end])
        except ApiError as refusal:
            assert refusal.status == 400
        else:
            assert read == whole, end


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP", "PDF"])
def test_damaged_bytes_give_a_page_or_a_refusal(shown, kind):
    rng, outcomes = random.Random(kind), set()
    clean = pdf([card()]) if kind == "PDF" else saved(CLEAN.resize((30, 20)), kind)
    for _ in range(100):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(min(len(data), rng.choice([40, 200, 2000])))] = rng.randrange(256)
        try:
            outcomes.add(len(shown(bytes(data), max_pixels=200_000)) and 200)
        except ApiError as refusal:
            outcomes.add(refusal.status)
    assert outcomes <= {200, 400, 413}
