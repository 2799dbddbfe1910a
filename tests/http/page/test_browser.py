"""The page in Chromium over a scripted engine, for faults and for what no small model writes."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import expect

from galley.server.documents.findings import Finding
from galley.server.documents.geometry import Box
from galley.server.ocr.reply import Assembler
from support.ocr import office, pages
from support.scripted import scripted
from tests.documents import files
from tests.documents.test_office import needs_libreoffice
from tests.ocr.script import KEY, LOOP, STALL, document, region, until

pytestmark = pytest.mark.full

REPLY = """Three things stand out:

1. **Lanterns** went to `Lisbon`.
2. The cost is $\\frac{a}{b} + x^2$.

| Port | Count |
|---|---|
| Lisbon | 40 |

<img src=x onerror=alert(1)> ![picture](/static/icon.svg) [link](javascript:alert(1))"""


@pytest.fixture(scope="module")
def thinker(model, tmp_path_factory):
    recipe = tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    recipe.write_text("reasoning_parser: deepseek_r1")
    with scripted(
        model, "--recipe", recipe, "--api-key", KEY, "--served-model-name", "thinker"
    ) as server:
        yield server


def upload(name, data):
    return {"name": name, "mimeType": "", "buffer": data}


def run_snippets(page, folder):
    """What each prints."""
    page.get_by_role("link", name="Request").click()
    expect(page.locator("#snippets")).to_be_visible()
    snippets = page.locator("#snippets pre").all_text_contents()
    assert KEY not in "".join(snippets)
    options = {
        "cwd": folder,
        "env": os.environ | {"GALLEY_API_KEY": KEY},
        "text": True,
        "timeout": 180,
    }
    return [
        subprocess.check_output([program, "-c", code], **options)
        for program, code in zip(("bash", sys.executable), snippets, strict=True)
    ]


def test_a_chat_by_keyboard(thinker, visit, look, tmp_path):
    thinker.say(f"<think>Let me count.</think>{REPLY}", group=5)
    page = visit(thinker)
    expect(page.get_by_role("heading", name="Try the model")).to_be_visible()
    look(page, "empty")
    (note := tmp_path / "it's a $note.txt").write_text("Forty lanterns")
    page.locator("#attach").set_input_files(note)
    expect(page.get_by_role("button", name=f"Remove {note.name}")).to_be_visible()
    question = 'What\'s `new` in "$HOME"? \\ <b>é</b>'
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")

    reply = page.locator(".reply")
    expect(reply.locator("td").first).to_have_text("Lisbon")
    expect(reply.locator("mfrac")).to_be_visible()
    expect(reply).to_contain_text(
        "<img src=x onerror=alert(1)> picture [link](javascript:alert(1))"
    )
    expect(reply.locator("img, a")).to_have_count(0)
    expect(reply.locator(".figures")).to_contain_text(re.compile(r"\d+ tokens .*first after"))
    expect(reply.get_by_text("Let me count.")).to_be_hidden()
    reply.get_by_text("Thought").press("Enter")
    expect(reply.get_by_text("Let me count.")).to_be_visible()
    look(page, "chat")

    prompt, asked = thinker.prompt, len(thinker.core.requests)
    assert question in prompt and "Forty lanterns" in prompt
    assert all("Three things stand out" in printed for printed in run_snippets(page, tmp_path))
    sent = [request.prompt_token_ids for request in thinker.core.requests[asked:]]
    assert list(map(thinker.tokenizer.decode, sent)) == [prompt, prompt]
    look(page, "request")
    page.get_by_role("link", name="Recipe").press("Enter")
    expect(page.get_by_role("row").filter(has_text="deepseek_r1").first).to_contain_text(
        "recipe.yaml"
    )
    look(page, "recipe")


def test_a_refused_message_comes_back_and_a_reply_can_be_stopped(thinker, visit):
    page = visit(thinker)
    page.locator("#attach").set_input_files(upload("a.bin", b"\0\1"))
    expect(page.get_by_role("button", name="Remove a.bin")).to_be_visible()
    page.get_by_label("Message").fill("Read this")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("The file is not a PDF")
    expect(page.get_by_label("Message")).to_have_value("Read this")

    page.get_by_role("button", name="Remove a.bin").click()
    thinker.say("<think>Hm</think>Half a reply")
    thinker.core.steps, thinker.core.finish = thinker.core.steps[:-1], None
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply")).to_contain_text("Half a reply")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_have_text("Stopped")
    until(lambda: not thinker.core.running)


def test_a_wrong_key_is_asked_for_again_and_the_docs_send_a_request(thinker, visit, look):
    thinker.say("<think>Hm</think>From the docs")
    page = visit(thinker, "/docs")
    route = page.locator(".route").filter(has=page.get_by_text("/v1/chat/completions", exact=True))
    route.locator("summary").first.click()
    expect(route.get_by_text("temperature", exact=True)).to_be_visible()
    route.get_by_role("button", name="Send").click()
    for title, key in (("This server needs a key", "wröng€"), ("That key is wrong", KEY)):
        expect(page.get_by_role("heading", name=title)).to_be_visible()
        page.keyboard.type(key)
        page.keyboard.press("Enter")
    expect(route.locator("pre")).to_contain_text('"content": "From the docs"')
    look(page, "docs")
    for summary in page.locator(".route:not([open]) > summary").element_handles():
        summary.evaluate("summary => summary.click()")
    expect(page.locator(".try")).to_have_count(page.locator(".route").count())


def test_flagged_pages_are_marked_and_the_text_can_be_taken_away(
    frontend, script, visit, look, tmp_path
):
    figure = region("image", box=(67, 500, 333, 799))
    script.answers = {0: region("title", "Page 0") + figure, 1: LOOP * 2}
    cards = [files.card("Page 0"), files.card("Page 1"), files.card(size=(14_400, 14_400))]
    (path := tmp_path / "a, b's.pdf").write_bytes(pages.pdf(cards))
    page = visit(frontend)
    expect(page.get_by_text("Drop a document here")).to_be_visible()
    page.locator("#document").set_input_files(path)
    expect(page.locator("#progress")).to_contain_text("3 of 3 pages read")
    first, looped, vast = page.locator("article").all()
    expect(looped.locator(".badge")).to_have_text("The model looped")
    expect(vast).to_contain_text("200x200 inches")
    expect(first.locator(".markdown img")).to_be_visible()
    picture = first.locator("figure > img").bounding_box()
    box = first.locator("[data-kind=title]").bounding_box()
    shares = (box["x"] - picture["x"]) / picture["width"], box["height"] / picture["height"]
    assert shares == pytest.approx((0.1, 0.2), abs=0.01)
    look(page, "flagged")

    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_attached()
    assert page.evaluate("navigator.clipboard.readText()").startswith("<!-- page 1 -->\n\n# Page 0")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    saved = Path(download.value.path()).read_text()
    assert "](data:image/jpeg;base64," in saved and "<!-- truncated: repetition" in saved
    assert all("# Page 0" in printed for printed in run_snippets(page, tmp_path))


def test_a_doubt_is_said_and_drawn(frontend, script, visit, look):
    findings = [
        Finding("doubt", "missing_text", "A <b>line</b> was not read.", Box(20, 100, 200, 160))
    ]
    findings += [Finding("mended", "number", "4717 became 4711.", Box(150, 30, 240, 70))]
    assemble = Assembler.page
    page = visit(frontend)
    expect(page.get_by_text("Drop a document here")).to_be_visible()
    with mock.patch.object(
        Assembler, "page", lambda self, result: assemble(self, replace(result, findings=findings))
    ):
        page.locator("#document").set_input_files(upload("a.pdf", document(1)))
        expect(page.locator("#progress")).to_have_text("1 of 1 page read · 1 flagged")
    expect(page.locator(".badge")).to_have_text("In doubt")
    expect(page.locator("article .flag")).to_have_text("A <b>line</b> was not read.")
    expect(page.locator("[data-kind=doubt]")).to_be_visible()
    expect(page.get_by_text("1 mended")).to_be_visible()
    look(page, "doubt")
    page.get_by_label("Boxes").uncheck()
    expect(page.locator("[data-kind=doubt]")).to_be_hidden()


def test_a_document_can_be_stopped_and_read_on(frontend, script, visit):
    script.answers[1] = STALL
    page = visit(frontend)
    expect(page.get_by_text("Drop a document here")).to_be_visible()
    page.locator("#document").set_input_files(upload("notes.txt", b"Text"))
    expect(page.get_by_role("alert")).to_contain_text("The file is not a PDF")
    page.locator("#document").set_input_files(upload("a.pdf", document(11)))
    expect(page.locator("#progress")).to_have_text("9 of 11 pages read")
    page.get_by_role("button", name="Stop").click()
    until(lambda: not frontend.core.running)
    script.answers = {}
    page.get_by_role("button", name="Read on").click()
    expect(page.locator("#progress")).to_have_text("11 of 11 pages read")
    expect(page.locator(".markdown")).to_have_text([f"Page {index}" for index in range(11)])


@needs_libreoffice
def test_an_office_file_is_converted_once(frontend, script, visit):
    page = visit(frontend)
    expect(page.get_by_text("Drop a document here")).to_be_visible()
    converter = frontend.front.state.gateway.office
    with mock.patch.object(converter, "_convert", wraps=converter._convert) as convert:
        page.locator("#document").set_input_files(upload("a.pptx", office.pptx("Page 0", "Page 1")))
        expect(page.locator(".markdown")).to_have_text(["Page 0", "Page 1"])
    assert convert.call_count == 1
