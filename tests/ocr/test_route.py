"""/v1/ocr over a scripted engine: the reply's shape, retries, limits, and clients that leave."""

import base64
import io
from dataclasses import replace

import httpx
import pytest
from mistralai.client import Mistral
from mistralai.client.errors import SDKError
from PIL import Image

from support.ocr import pages
from tests.documents import files
from tests.ocr.checks.answers import CLOSING, OPENING, between, notice
from tests.ocr.requests import RICH, TABLE, outcomes, uri
from tests.ocr.script import KEY, LIMITS, document, region


def corners(item):
    return item.top_left_x, item.top_left_y, item.bottom_right_x, item.bottom_right_y


def test_pages_come_back_in_order_whichever_ends_first(sdk, script):
    script.waits = {0: 11, 1: 5}
    reply = sdk(data := document(12))
    assert [(page.index, page.markdown) for page in reply.pages] == [
        (index, f"Page {index}") for index in range(12)
    ]
    assert reply.model == "reader"
    assert (reply.usage_info.pages_processed, reply.usage_info.doc_size_bytes) == (12, len(data))
    assert reply.pages[0].dimensions.model_dump() == {"dpi": 144, "width": 300, "height": 200}


def test_by_default_everything_is_inline_and_figures_count_through_the_document(sdk, script):
    script.answers = {0: RICH, 1: RICH}
    page = sdk(document(2)).pages[1]
    assert page.markdown.split("\n\n") == [
        "Draft", "# Report", TABLE, "![img-2.jpeg](img-2.jpeg)", "![img-3.jpeg](img-3.jpeg)", "7",
    ]  # fmt: skip
    assert [(i.id, i.image_base64) for i in page.images] == [
        (f"img-{n}.jpeg", None) for n in (2, 3)
    ]
    assert not (page.blocks or page.tables or page.header or page.footer)


def test_every_option_at_once(sdk, script):
    script.answers = {0: RICH, 1: RICH, 2: RICH}
    flags = ("include_image_base64", "include_blocks", "extract_header", "extract_footer")
    options = {"table_format": "markdown", "image_min_size": 20, "image_limit": 2}
    _, page, last = sdk(document(3), **dict.fromkeys(flags, True), **options).pages
    assert page.markdown == "# Report\n\n[tbl-1.md](tbl-1.md)\n\n![img-1.jpeg](img-1.jpeg)"
    assert (page.header, page.footer, last.images) == ("Draft", "7", [])
    assert page.tables[0].content == "| A | B |\n| --- | --- |\n| 1 |  |"
    assert [block.type for block in page.blocks] == ["header", "title", "table", "image", "footer"]
    assert (page.blocks[2].table_id, page.blocks[3].image_id) == ("tbl-1.md", "img-1.jpeg")
    (figure,) = page.images
    assert corners(figure) == corners(page.blocks[3]) == (20, 100, 100, 159)
    crop = Image.open(io.BytesIO(base64.b64decode(figure.image_base64.partition(",")[2])))
    assert (crop.format, files.ink(crop)) == ("JPEG", 80 * 59)  # The card's black square.
    (table,) = sdk(document(1), table_format="html").pages[0].tables
    assert (table.id, table.content) == ("tbl-0.html", TABLE)


def test_boxes_lie_on_the_page_as_a_viewer_shows_it(sdk, script):
    script.answers[0] = RICH
    (page,) = sdk(pages.pdf([replace(files.card(), entries="/Rotate 90")])).pages
    assert (page.dimensions.width, page.dimensions.height) == (200, 300)
    assert corners(page.images[0]) == (41, 20, 100, 100)


@pytest.mark.parametrize("chosen", [[4, 0, 2, 3, 2], "0,2-4", " 2-3, 0 ,3-4"])
def test_only_chosen_pages_are_read(sdk, script, chosen):
    assert [page.index for page in sdk(document(6), pages=chosen).pages] == [0, 2, 3, 4]
    assert sorted(script.asked) == [0, 2, 3, 4]


def test_every_way_of_sending_a_file(frontend, sdk, upload):
    image = pages.picture(files.card())
    mislabelled = uri(files.tiff([image, image], compression="tiff_lzw"), "image/png")
    (path := frontend.folder / "a scan.pdf").write_bytes(document(2))
    for source in (
        {"type": "image_url", "image_url": mislabelled},
        {"type": "image_url", "image_url": {"url": mislabelled, "detail": "high"}},
        {"type": "document_url", "document_url": path.as_uri(), "document_name": "../x"},
    ):
        reply = sdk(b"", document=source, model=None)
        assert [page.markdown for page in reply.pages] == ["Page 0", "Page 1"]
    named_wrongly = ("../scan.png", document(4), "image/png")
    for chosen in ("1,3", "[1, 3]", ["1", "3"]):
        reply = upload(named_wrongly, pages=chosen, include_blocks="true", model="reader")
        assert outcomes(reply) == [("stop", "Page 1"), ("stop", "Page 3")]


def test_the_mode_comes_from_the_body_or_a_header(sdk, upload, script):
    sdk(document(1))
    default = script.prompt_tokens
    sdk(document(1), http_headers={"X-Galley-Image-Mode": "tiny"})
    assert script.prompt_tokens == default - 273 + 73
    upload(document(1), image_mode="large")
    assert script.prompt_tokens == default - 273 + 421


def test_a_blank_page_costs_the_engine_nothing(upload, script):
    reply = upload(pages.pdf([pages.Page(), files.card()]))
    assert (outcomes(reply), script.asked) == ([("stop", ""), ("stop", "Page 1")], [1])


def test_a_uuid_cannot_stand_for_an_image(frontend, script):
    for text in ("one", "two"):
        url = uri(pages.saved(pages.picture(files.card(text)), "PNG"), "image/png")
        content = [{"type": "image_url", "image_url": {"url": url}, "uuid": "page"}]
        body = {"messages": [{"role": "user", "content": content}]}
        reply = frontend.http.post("/v1/chat/completions", json=body)
        assert reply.headers["x-galley-ignored"] == "messages.content.uuid"
    first, second = (request.mm_features[0].identifier for request in frontend.core.requests[-2:])
    assert first != second


def test_unknown_fields_are_reported(frontend, script):
    document_ = {"document_url": uri(document(1), "application/pdf"), "owner": "me"}
    reply = frontend.http.post("/v1/ocr", json={"document": document_, "priority": 1})
    assert (reply.status_code, reply.headers["x-galley-ignored"]) == (
        200,
        "priority, document.owner",
    )


ONE = {"document_url": uri(document(1))}


@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"document": None}, 400, "document", "document"),
        ({"document": {"type": "image_url", **ONE}}, 400, "document", "as its type says"),
        ({"document": {"type": "file", "file_id": "x"}}, 404, "document.file_id", "no file"),
        ({"document": {"document_url": "scan.pdf"}}, 400, "document.document_url", "data:"),
        ({"document": {"document_url": "data:;base64,*"}}, 400, "document.document_url", "base64"),
        ({"document": {"document_url": uri(document(2)[:600])}}, 400, "document", "cut off"),
        ({"document": {"document_url": uri(document(31))}}, 400, "pages", "document_pages"),
        ({"document": {"document_url": uri(bytes(100_001))}}, 413, "document.document_url", "100,"),
        ({"model": "gpt-4o"}, 404, "model", "reader"),
        ({"pages": [1]}, 400, "pages", "from 0 to 0"),
        ({"pages": "1-999999999"}, 400, "pages", "from 0 to 0"),
        *(({"pages": p}, 400, "pages", "pages") for p in ([-1], [True], [], "2-1", "x", 1, {})),
        ({"image_mode": "huge"}, 400, "image_mode", "tiny, small, base, large, gundam"),
        ({"image_limit": -1}, 400, "image_limit", "0"),
        ({"include_blocks": "yes"}, 400, "include_blocks", "boolean"),
        ({"table_format": "csv"}, 400, "table_format", "'markdown' or 'html'"),
        ({"inclde_blocks": True}, 400, "inclde_blocks", "Did you mean `include_blocks`"),
        ({"document_annotation_prompt": "x"}, 400, "document_annotation_format", "needs a"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_before_the_engine(frontend, script, fields, status, param, words):
    reply = frontend.http.post("/v1/ocr", json={"model": None, "document": ONE} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], script.asked) == (status, param, [])
    assert words in error["message"]


@pytest.mark.parametrize("pages", [list(range(8)), "0-999999999", "0,1,5"])
def test_pages_past_the_end_are_passed_over(sdk, pages):
    assert [page.index for page in sdk(document(2), pages=pages).pages] == [0, 1]


def test_mistrals_sdk_lists_the_model(frontend):
    with Mistral(api_key=KEY, server_url=frontend.url) as client:
        (card,) = client.models.list().data
        assert client.models.retrieve(model_id="reader").id == card.id == "reader"
    assert card.capabilities.ocr


def test_a_long_document_can_be_read_in_parts(upload):
    assert outcomes(upload(document(31), pages="30")) == [("stop", "Page 30")]


def test_the_sdk_shows_the_cause_of_a_refusal(sdk):
    with pytest.raises(SDKError, match="encrypted; save a copy without the password"):
        sdk(files.encrypted(files.card(), b"secret"))


def test_a_bad_upload_is_told_how_to_upload(frontend, upload):
    multipart = {"content-type": "multipart/form-data"}
    for options in (
        {"content": document(1)},
        {"files": {"document": document(1)}},
        {"files": {"file": (None, "scan.pdf")}},
        {"files": [("file", document(1)), ("file", document(1))]},
        {"content": document(1), "headers": multipart},
    ):
        reply = frontend.http.post("/v1/ocr", **options)
        assert reply.status_code == 400
        assert "curl -F file=@scan.pdf" in reply.text
    assert upload(document(1), image_mode=["tiny", "base"]).status_code == 400
    for limit in ("document_bytes", "body_bytes"):
        assert upload(document(1).ljust(LIMITS[limit] + 1)).status_code == 413
    assert httpx.post(f"{frontend.url}/v1/ocr", trust_env=False).status_code == 401


def test_the_route_is_documented(frontend):
    operation = frontend.http.get("/openapi.json").json()["paths"]["/v1/ocr"]["post"]
    bodies = operation["requestBody"]["content"]
    assert "document" in bodies["application/json"]["schema"]["properties"]
    assert "file" in bodies["multipart/form-data"]["schema"]["properties"]


def test_a_model_without_ocr_says_which_to_serve(frontend, upload, monkeypatch):
    monkeypatch.setattr(frontend.front.state, "ocr", None)
    reply = upload(document(1))
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_model")
    assert "granite-docling" in reply.text


def test_a_page_is_checked_in_the_workers_and_counted(frontend, script):
    script.is_checked = True
    script.answers[0] = region(
        "text", between("It costs 80 a day and 5 more."), (50, 150, 990, 850)
    )
    counts = [
        ("galley_ocr_pages_total", {"outcome": "doubt"}),
        ("galley_ocr_findings_total", {"status": "mended", "kind": "number"}),
    ]
    before = [frontend.metric(name, **labels) for name, labels in counts]
    data = pages.pdf([notice("It costs 30 a day and more.")])
    (page,) = frontend.http.post("/v1/ocr", files={"file": data}).json()["pages"]
    assert page["markdown"].startswith(f"{OPENING}\n\nIt costs 30 a day and 5 more.\n\n{CLOSING}")
    assert (page["finish_reason"], page["outcome"]) == ("error", "doubt")
    assert [each["status"] for each in page["findings"]] == ["checked", "doubt", "mended"]
    assert [frontend.metric(name, **labels) - 1 for name, labels in counts] == before
    unchecked = frontend.http.post("/v1/ocr", files={"file": data}, data={"check_text": "false"})
    assert unchecked.json()["pages"][0]["markdown"] == between("It costs 80 a day and 5 more.")
