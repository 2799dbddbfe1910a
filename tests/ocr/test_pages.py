"""Office files on `/v1/ocr`, and the routes that convert and draw a document."""

import io

import pytest
from PIL import Image

from support.ocr import office, pages
from tests.documents import files
from tests.documents.test_office import needs_libreoffice
from tests.ocr.script import LIMITS, document


def post(frontend, route, data, **fields):
    return frontend.http.post(route, data=fields, files={"file": data}, timeout=120)


@needs_libreoffice
@pytest.mark.full
def test_an_office_file_is_read_within_the_limits(frontend, script):
    data = office.pptx("Page 0", "Page 1")
    reply = post(frontend, "/v1/ocr", data).json()
    assert [page["markdown"] for page in reply["pages"]] == ["Page 0", "Page 1"]
    assert reply["usage_info"]["doc_size_bytes"] == len(data)
    refusal = post(frontend, "/v1/ocr", office.docx(*["Text"] * (LIMITS["document_pages"] + 1)))
    assert refusal.json()["error"]["code"] == "limit_document_pages"


def test_a_preview_is_the_page_as_a_viewer_shows_it(frontend):
    upright = pages.picture(files.card())
    reply = post(
        frontend,
        "/v1/ocr/preview",
        files.tiff([upright.rotate(180), upright.convert("1")], compression="tiff_lzw"),
        page="0",
    )
    assert reply.headers["x-galley-pages"] == "2"
    assert files.distance(Image.open(io.BytesIO(reply.content)), upright.rotate(180)) < 2


@pytest.mark.parametrize(
    ("route", "data", "page", "cause"),
    [
        ("preview", document(2), "2", "from 0 to 1"),
        ("preview", document(2), "-1", "from 0 to 1"),
        ("preview", b"Text", "", "not a PDF"),
        ("convert", pages.saved(Image.new("L", (9, 9)), "PNG"), "", "needs no converting"),
        ("convert", b"PK\3\4" + bytes(LIMITS["document_bytes"]), "", "100,000"),
    ],
    ids=range(5),
)
def test_a_refusal_names_its_cause(frontend, route, data, page, cause):
    reply = post(frontend, f"/v1/ocr/{route}", data, page=page)
    assert reply.is_client_error and cause in reply.json()["error"]["message"]
