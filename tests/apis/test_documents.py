"""Files in a conversation, on all three chat APIs."""

import base64
import io

import pypdfium2 as pdfium
import pytest
from PIL import Image

from support import tiny
from support.ocr import office, pages
from support.oddities import data_url
from support.scripted import scripted
from tests.documents import files
from tests.documents.test_office import needs_libreoffice

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES]
TWO_PAGES = pages.pdf([files.card("Invoice 4711"), files.card("Total 99")])
SCAN = files.scan(pages.picture(pages.prose(1)))
PHOTO = files.scan(Image.effect_noise((300, 300), 120).resize((900, 900)).point(lambda v: v // 2))


def part(route, data=None, url=None):
    if route == CHAT:
        return {
            "type": "file",
            "file": {"filename": 'a "b".pdf', "file_data": url or data_url(data)},
        }
    if route == RESPONSES:
        where = {"file_url": url} if url else {"file_data": base64.b64encode(data).decode()}
        return {"type": "input_file", "filename": 'a "b".pdf'} | where
    source = {"type": "url", "url": url}
    if not url:
        source = {"type": "base64", "data": base64.b64encode(data).decode()}
    return {"type": "document", "title": 'a "b".pdf', "source": source}


def ask(server, route, *parts):
    field = "input" if route == RESPONSES else "messages"
    body = {field: [{"role": "user", "content": list(parts)}], "max_tokens": 9}
    return server.http.post(route, json=body)


def prompt_for(server, data, route=CHAT):
    reply = ask(server, route, part(route, data))
    assert reply.status_code == 200, reply.text
    return server.prompt


@pytest.mark.parametrize("route", ROUTES)
def test_a_text_model_gets_the_text(server, route):
    text = "[Page 1]\nInvoice 4711\n[Page 2]\nTotal 99"
    expected = f'<document name="a &quot;b&quot;.pdf">\n{text}\n</document>'
    assert expected in prompt_for(server, TWO_PAGES, route)


@needs_libreoffice
@pytest.mark.full
def test_an_office_file_is_read_as_it_prints(server):
    prompt = prompt_for(server, office.docx("Invoice 4711", "Total 99"))
    assert "[Page 1]\nInvoice 4711\n[Page 2]\nTotal 99\n</document>" in prompt


def test_a_file_in_a_tools_output(server):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [part(RESPONSES, TWO_PAGES)],
    }
    reply = server.http.post(
        RESPONSES, json={"input": [{"role": "user", "content": "Hi"}, call, output]}
    )
    assert (reply.status_code, "Total 99" in server.prompt) == (200, True)


@pytest.mark.parametrize("appearance", [True, False])
def test_a_forms_values_are_read(server, appearance):
    assert "Mallow Lane" in prompt_for(server, files.form("Mallow Lane", appearance))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_file_as_editors_save_it(server, encoding):
    assert ">\nBMW, café\nb\n</document>" in prompt_for(server, "BMW, café\r\nb".encode(encoding))


def joined(*documents):
    whole, out = pdfium.PdfDocument.new(), io.BytesIO()
    for data in documents:
        whole.import_pages(pdfium.PdfDocument(data))
    whole.save(out)
    return out.getvalue()


def test_blank_pages_and_photographs_are_no_scans(server):
    prompt = prompt_for(server, joined(TWO_PAGES, pages.pdf([pages.Page()]), PHOTO))
    assert "[Page 3]\n[A blank page]\n[Page 4]\n[A picture, which is not shown]" in prompt


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SCAN, "is a scan, with no text of its own on page 1"),
        (joined(TWO_PAGES, SCAN), "on page 3, so"),
        (files.scan(Image.open(io.BytesIO(pages.scanned(pages.prose(2), 2)))), "is a scan"),
        (PHOTO, "has no text of its own"),
        (pages.saved(pages.picture(files.card()), "PNG"), "is an image"),
        (TWO_PAGES[:-60], "cut off"),
        ("café".encode("utf-16"), "an image or UTF-8 text"),
        (b"PK\3\4\0\0", "cut off or damaged"),
    ],
    ids=range(8),
)
def test_what_a_text_model_cannot_read_is_refused_with_the_cause(server, route, data, cause):
    before = len(server.core.requests)
    reply = ask(server, route, part(route, data))
    assert (reply.status_code, len(server.core.requests)) == (400, before)
    assert cause in reply.json()["error"]["message"]


def test_urls_and_limits(model, site):
    site.files["/a.pdf"] = TWO_PAGES
    url = f"http://127.0.0.1:{site.port}/a.pdf"
    flags = ["--allowed-media-networks", "127.0.0.1", "--limit", "document_pages=3"]
    with scripted(model, *flags, "--limit", "document_bytes=20k") as server:
        for route in ROUTES:
            assert ask(server, route, part(route, url=url)).status_code == 200
            assert "Total 99" in server.prompt
        twice = ask(server, CHAT, *[part(CHAT, url=url)] * 2).json()["error"]
        assert (twice["code"], twice["param"]) == ("limit_document_pages", "messages[0].content[1]")
        assert ask(server, CHAT, part(CHAT, b"x" * 20_001)).status_code == 413


def test_a_model_that_sees_gets_the_pages_too(tmp_path):
    with scripted(tiny.write_vision(tmp_path / "model"), "--recipe", "none") as server:
        for route in ROUTES:
            assert "Total 99" in prompt_for(server, TWO_PAGES, route)
            assert len(server.core.requests[-1].mm_features) == 2
        red = Image.new("RGB", (96, 64), "red")
        for data in (SCAN, pages.saved(red, "PDF"), pages.saved(red, "PNG")):
            prompt_for(server, data)
            assert len(server.core.requests[-1].mm_features) == 1
