import os
import shutil
from pathlib import Path

import pytest

from tests.ocr.conftest import frontend, script  # noqa: F401

WAIT = 180_000  # ms. A real page takes long on a CPU.
# The machine's own Chromium, which can reach no host but this one.
FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=WAIT)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a server's page. No script may fail, break the policy or ask another host."""
    context = browser.new_context(viewport={"width": 1200, "height": 760})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(WAIT)
    faults = []

    def open_page(server, path="/"):
        def on_console(message):
            if message.type == "error" and "Failed to load resource" not in message.text:
                faults.append(message.text)

        def on_request(request):
            if not request.url.startswith((f"{server.url}/", "blob:", "data:")):
                faults.append(request.url)

        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", on_console)
        page.on("request", on_request)
        page.goto(server.url + path)
        if server.api_key and path == "/":
            page.get_by_role("textbox", name="API key").fill(server.api_key)
            page.keyboard.press("Enter")
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture
def look():
    """Checks that a view fits a phone. With SCREENSHOTS set to a folder, it saves pictures."""

    def look_at(page, name):
        folder, size = os.environ.get("SCREENSHOTS"), page.viewport_size
        for kind, width, scheme in (
            ("phone", 380, "light"),
            ("dark", 0, "dark"),
            ("light", 0, "light"),
        ):
            page.set_viewport_size(size | {"width": width or size["width"]})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), kind
            if folder:
                page.screenshot(path=Path(folder, f"{name}-{kind}.png"))

    return look_at
