"""The page in Chromium, on a real chat model and a real OCR model that share a port."""

import re

import pytest
from playwright.sync_api import expect

from support.ocr import pages
from support.serving import SMOLLM, serve
from tests.ocr.script import KEY

pytestmark = pytest.mark.full

GRANITE = "ibm-granite/granite-docling-258M"


@pytest.fixture(scope="module")
def server(browser):
    flags = ["--enforce-eager", "--drafts", "on", "--api-key", KEY]
    with serve(GRANITE, SMOLLM, *flags, api_key=KEY) as server:
        yield server


def test_a_chat_shows_its_speed_and_its_drafts(server, visit, look):
    page = visit(server)
    expect(page.get_by_label("Model", exact=True)).to_have_value(SMOLLM)
    page.get_by_text("Prediction", exact=True).click()
    page.get_by_label("Prediction").fill("The capital of France is Paris.")
    page.get_by_label("Message").fill("What is the capital of France?")
    page.keyboard.press("Enter")
    expect(page.locator(".reply .markdown")).to_contain_text("Paris")
    figures = page.locator(".figures").text_content()
    assert re.search(r"tokens/s .* [1-9]\d* of \d+ drafts accepted", figures)
    look(page, "real-chat")


def test_a_document_is_read_beside_its_boxes(server, visit, look, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(pages.pdf([pages.report(1, rows=3)]))
    page = visit(server)
    page.get_by_label("Model", exact=True).select_option(GRANITE)
    page.locator("#document").set_input_files(path)
    expect(page.locator("#progress")).to_have_text("1 of 1 page read")
    expect(page.locator("article th")).to_have_text(["Port", "Cargo", "Count", "Price"])
    expect(page.locator("article .markdown img")).to_be_visible()
    kinds = [box.get_attribute("data-kind") for box in page.locator(".box").all()]
    assert kinds == ["title", "text", "table", "image", "caption"]
    look(page, "real-ocr")
