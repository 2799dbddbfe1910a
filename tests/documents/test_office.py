"""Office files through the real LibreOffice."""

import asyncio
import shutil
import subprocess
import sys
import tempfile

import psutil
import pypdfium2
import pytest
from PIL import Image

from galley.server.core.errors import ApiError
from galley.server.documents import office as converter
from galley.server.documents.pool import WorkerPool
from support.ocr import office
from support.ocr.pages import saved
from tests.http.harness import file_server

needs_libreoffice = pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")

RED = saved(Image.new("RGB", (40, 40), "red"), "PNG")


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """The PDF of a file. Nothing may be left behind, however that ends."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    async def convert(data, timeout):
        (path := tmp_path / "document").write_bytes(data)
        workers = WorkerPool()
        try:
            async with converter.Office(workers, timeout).drawable(path) as pdf:
                return pypdfium2.PdfDocument(pdf.read_bytes())
        finally:
            workers.close()

    yield lambda data, timeout=120: asyncio.run(convert(data, timeout))
    assert not list(scratch.iterdir())
    running = psutil.process_iter(["cmdline"])
    ours = [found for found in running if str(scratch) in " ".join(found.info["cmdline"] or ())]
    assert not psutil.wait_procs(ours, timeout=10)[1]


def texts(document):
    return [page.get_textpage().get_text_bounded() for page in document]


def is_red(document):
    colours = document[0].render().to_pil().convert("RGB").getcolors(1 << 24)
    return any(count > 1000 and red > 200 and green < 50 for count, (red, green, _) in colours)


@needs_libreoffice
@pytest.mark.full
@pytest.mark.parametrize("make", [office.pptx, office.xlsx])
def test_each_slide_and_sheet_is_a_page(converted, make):
    assert texts(converted(make("One", "Zwölf"))) == ["One", "Zwölf"]


@needs_libreoffice
@pytest.mark.full
@pytest.mark.parametrize("make", [office.docx, office.pptx])
@pytest.mark.parametrize("scheme", ["http", "file"])
def test_a_linked_picture_is_not_loaded(converted, tmp_path, monkeypatch, make, scheme):
    """LibreOffice as it comes does load it, and the sandbox alone is enough to stop that."""
    (tmp_path / "red.png").write_bytes(RED)
    monkeypatch.setattr(converter, "_SETTINGS", "<items/>")
    with file_server() as server:
        server.files["/red.png"] = RED
        place = f"http://127.0.0.1:{server.port}" if scheme == "http" else tmp_path.as_uri()
        data = make("Text", picture=f"{place}/red.png")
        document = converted(data)
        assert (is_red(document), server.seen) == (False, [])
        assert "Text" in texts(document)[0]
        monkeypatch.setattr(converter, "_SANDBOX", ("sh", "-c", 'shift; exec "$@"'))
        assert is_red(converted(data))
        assert bool(server.seen) == (scheme == "http")


@needs_libreoffice
@pytest.mark.full
def test_a_formula_fetches_nothing(converted):
    with file_server() as server:
        server.files["/text"] = b"Fetched"
        data = office.xlsx(
            "One", formula=f'_xlfn.WEBSERVICE("http://127.0.0.1:{server.port}/text")'
        )
        assert "Fetched" not in texts(converted(data))[0]
        assert not server.seen


def test_the_sandbox_allows_its_folder_and_no_other_file_or_connection(tmp_path):
    (own := tmp_path / "own").mkdir()
    for folder in (own, tmp_path):
        (folder / "file").write_text("text")

    def allowed(line):
        command = [*converter._SANDBOX, own, "10", "/bin/bash", "-c", line]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    assert allowed(f"cat {own}/file > {own}/copy")
    assert not allowed(f"cat {tmp_path}/file")
    assert not allowed(f"echo > {tmp_path}/new")
    with file_server() as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.port}"
        subprocess.run(["/bin/bash", "-c", connect], check=True, timeout=60)
        assert not allowed(connect)


@needs_libreoffice
def test_a_slow_conversion_is_ended(converted):
    with pytest.raises(ApiError, match=r"took more than 0\.3 seconds"):
        converted(office.docx(*["Text"] * 5000), timeout=0.3)


@needs_libreoffice
def test_a_kernel_that_cannot_confine_libreoffice_is_a_refusal(converted, monkeypatch):
    monkeypatch.setattr(converter, "_SANDBOX", (sys.executable, "-c", "exit(78)"))
    with pytest.raises(ApiError, match="Landlock"):
        converted(office.docx("Text"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(office.docx("Text")[:-30], "cut off or damaged", id="cut off"),
        pytest.param(office.zipped({"a.txt": "Text"}), "ZIP, but no DOCX", id="another ZIP"),
        pytest.param(
            office.docx("<unclosed>"),
            "could not open the file",
            id="broken XML",
            marks=[needs_libreoffice, pytest.mark.full],
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(converted, data, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        converted(data)
    assert (refusal.value.status, refusal.value.param) == (400, "document")
