"""`galley ocr`, against the real route over a scripted engine."""

import hashlib
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import pytest
from PIL import Image, ImageColor

from galley.server.cli import ocr as command
from galley.server.ocr_client import client, overlay
from galley.server.ocr_client.record import MANIFEST
from support.ocr import office, pages
from support.serving import free_port
from tests.documents import files
from tests.documents.test_office import needs_libreoffice
from tests.ocr.script import LIMITS, LOOP, STALL, document, region, until
from tests.ocr_client.folders import FIGURE, contents, joined, manifest, put, statuses

GALLEY_OCR = (sys.executable, "-m", "galley.server.cli.main", "ocr")
STORED = Path(__file__).parent / "stored"


def test_a_folder_becomes_markdown_figures_and_boxes(ocr, script):
    script.answers = {0: FIGURE, 5: FIGURE}
    put("in/a (1) é#.pdf", document(6))
    put("in/deep/B.JPG", pages.saved(pages.picture(files.card()), "JPEG"))
    put("in/notes.txt", b"")
    put("in/._B.JPG", b"")
    assert ocr("in", "--boxes") == (
        0,
        "2 of 2 files in out: 7 pages read.\n"
        "Passed over 2:\n  in/._B.JPG: hidden\n"
        "  in/notes.txt: not a PDF, an image or an Office file\n",
    )
    link = "a%20%281%29%20%C3%A9%23.pdf.pages/000{}-1.jpeg"
    first, last = (f"# Chart\n\n![000{n}-1.jpeg]({link.format(n)})" for n in (1, 6))
    middle = (f"Page {index}" for index in range(1, 5))
    assert Path("out/in/a (1) é#.pdf.md").read_text() == joined(first, *middle, last)
    with Image.open(Path("out/in", unquote(link.format(6)))) as figure:
        assert files.ink(figure) == 80 * 59
    with Image.open("out/in/deep/B.JPG.pages/0001-boxes.png") as boxes:
        assert boxes.size == (300, 200)
        assert boxes.getpixel((150, 60)) == ImageColor.getrgb(overlay.COLOURS["title"])
        assert boxes.getpixel((100, 150)) == ImageColor.getrgb(overlay.COLOURS["image"])


def test_a_second_run_reads_only_what_is_missing(ocr, script):
    assert ocr(put("a.pdf", document(3)))[0] == 0
    before = contents("out")
    assert ocr("a.pdf") == (0, "1 of 1 file in out: 0 pages read, 3 kept from an earlier run.\n")
    Path("out/a.pdf.md").unlink()
    Path("out/a.pdf.pages/0002.json").write_text('{"index": 1, "mark')
    assert (ocr("a.pdf")[0], script.asked, contents("out")) == (0, [1], before)
    assert (ocr("a.pdf", "--boxes")[0], script.asked) == (0, [])
    assert len(list(Path("out").rglob("*-boxes.png"))) == 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_after_an_interruption(frontend, ocr, script, stop):
    script.answers[5] = STALL
    words = [put("a.pdf", document(6)), "--url", frontend.url, "--out", "out"]
    with subprocess.Popen([*GALLEY_OCR, *words], stderr=subprocess.PIPE, text=True) as process:
        until(lambda: 5 in script.asked and Path("out/a.pdf.pages/0004.json").exists())
        process.send_signal(stop)
        said = process.communicate()[1]
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert said == "galley: Interrupted. Run the same command to carry on.\n"
    until(lambda: not frontend.core.running)
    assert not Path("out/a.pdf.md").exists()
    script.answers = {}
    assert (ocr("a.pdf")[0], sorted(script.asked)) == (0, [4, 5])
    assert Path("out/a.pdf.md").read_text() == joined(*(f"Page {index}" for index in range(6)))


def test_a_terminal_gets_a_progress_bar(frontend, ocr):
    words = [put("a.pdf", document(3)), "--url", frontend.url, "--out", "out"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run([*GALLEY_OCR, *words], stderr=theirs, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            shown += terminal.read(4096)
    assert b"Reading pages" in shown and b"3/3" in shown


def test_flagged_pages_and_bad_files_are_listed_and_stop_nothing(ocr, script):
    script.answers[1] = LOOP * 2
    put("in/a.pdf", pages.pdf([files.card(), files.card(), files.card(size=(14_400, 14_400))]))
    status, said = ocr("in")
    assert status == 3
    assert "  in/a.pdf, page 2: the model looped\n  in/a.pdf, page 3: could not be read\n" in said

    put("in/\x1b[2Jlocked.pdf", files.encrypted(files.card(), b"secret"))
    put("in/z.pdf", document(1))
    Path("in/gone.pdf").symlink_to("nowhere")
    Path("out/in/a.pdf.md").write_text("Corrected")
    status, said = ocr("in")
    assert (status, script.asked) == (1, [0])
    assert "2 pages flagged" in said
    assert "in/\\x1b[2Jlocked.pdf: The PDF is encrypted" in said
    assert "in/gone.pdf: It is not a regular file" in said
    assert Path("out/in/a.pdf.md").read_text() == "Corrected"


def test_a_changed_input_is_read_again_and_corrections_are_kept(ocr, script):
    script.answers[2] = FIGURE
    ocr(put("a.pdf", document(3)))
    ocr(put("a.pdf", document(2)))
    assert [Path(name).name for name in contents("out")] == [
        "a.pdf.md", "0001.json", "0002.json", "source.json",
    ]  # fmt: skip
    Path("out/a.pdf.md").write_text("Corrected")
    status, said = ocr(put("a.pdf", document(1)))
    assert (status, Path("out/a.pdf.md").read_text()) == (0, joined("Page 0"))
    assert "that version is now out/a.pdf.pages/edited-1.md" in said
    assert Path("out/a.pdf.pages/edited-1.md").read_text() == "Corrected"


def test_it_overwrites_nothing_that_is_not_this_inputs(ocr):
    ocr(put("a.pdf", document(1)))
    put("out/mine.pdf.md", b"My notes")
    before = contents("out")
    for words, cause in (
        ([put("other/a.pdf", document(2))], "are those of"),
        (["a.pdf", "other/a.pdf"], "would both be written as a.pdf.md"),
        (["a.pdf", "--image-mode", "tiny"], "read before by reader with no --image-mode"),
        ([put("mine.pdf", document(1))], "is in the way"),
    ):
        status, said = ocr(*words)
        assert (status, contents("out")) == (1, before)
        assert cause in said


def test_its_own_results_are_not_inputs(ocr, script):
    script.answers[0] = FIGURE
    put("in/a.pdf", document(1))
    ocr("in", "--out", "in/out", "--boxes")
    assert ocr("in", "--out", "in/out")[1].startswith("1 of 1 file in in/out: 0 pages read")


@pytest.mark.parametrize("limit", ["document_bytes", "body_bytes"])
def test_a_file_too_large_for_the_server_goes_a_page_at_a_time(ocr, limit):
    rng, count = random.Random(0), LIMITS[limit] // 40_000 + 1
    frames = [Image.frombytes("L", (200, 200 + n), rng.randbytes(50_000)) for n in range(count)]
    assert (
        ocr(put("a.tif", files.tiff([frame.convert("1").convert("L") for frame in frames])))[0] == 0
    )
    stored = [json.loads(path.read_text()) for path in sorted(Path("out").rglob("0*.json"))]
    assert [(page["index"], page["dimensions"]["height"]) for page in stored] == [
        (index, 200 + index) for index in range(count)
    ]


def test_mistakes_are_explained_and_bind_no_later_run(ocr):
    put("a.pdf", document(1))
    Path("empty").mkdir()
    for words, cause in (
        (["missing.pdf"], "missing.pdf does not exist"),
        (["empty"], "Found no PDF, image or Office file"),
        (["a.pdf", "--out", "a.pdf"], "File exists"),
        (["a.pdf", "--url", f"127.0.0.1:{free_port()}"], "Start one with `galley serve"),
        (["a.pdf", "--api-key", "wrong"], "give --api-key or set GALLEY_API_KEY"),
        (["a.pdf", "--model", "other"], "is not served here"),
        (["a.pdf", "--image-mode", "huge"], "must be one of tiny, small"),
    ):
        status, said = ocr(*words)
        assert status == 1
        assert cause in said
    assert ocr("a.pdf")[0] == 0


def test_it_waits_for_a_busy_server_but_not_for_ever(frontend, ocr, monkeypatch):
    admission, say = frontend.front.admission, command._print
    admission.close("Busy.")
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "RETRY_SECONDS", 0.5)
            status, said = ocr(put("a.pdf", document(1)))
        assert (status, said.splitlines()[-1]) == (1, "galley: Busy.")
        monkeypatch.setattr(command, "_print", lambda *a, **k: (admission.open(), say(*a, **k)))
        status, said = ocr("a.pdf")
        assert (status, said.splitlines()[-1]) == (0, "Busy. Trying again for 300 seconds.")
    finally:
        admission.open()


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_folder_from_each_released_format_is_resumed(ocr, script, version):
    """The files under stored/ are what users have on disk. Add to them; never change them."""
    shutil.copytree(STORED / version, ".", dirs_exist_ok=True)
    status, said = ocr("report.pdf")
    assert (status, script.asked) == (3, [2])
    assert "report.pdf, page 2: the model looped" in said
    assert Path("out/report.pdf.md").read_text() == Path("expected.md").read_text()


def test_a_folder_from_a_later_release_is_left_alone(ocr):
    ocr(put("a.pdf", document(1)))
    Path("out/a.pdf.pages/source.json").write_text('{"version": 3}')
    before = contents("out")
    status, said = ocr("a.pdf")
    assert (status, contents("out")) == (1, before)
    assert "Upgrade Galley" in said


def test_the_manifest_has_every_input_and_keeps_other_runs(ocr, script):
    ocr(put("loose.pdf", document(1)))
    script.answers[1] = LOOP * 2
    for name, data in {"a.pdf": document(1), "b": document(2), "c.pdf": b"", "d.txt": b"x"}.items():
        put(f"in/{name}", data)
    ocr("in")
    assert statuses() == [
        ("in/a.pdf", "done"), ("in/b", "flagged"), ("in/c.pdf", "failed"),
        ("in/d.txt", "passed_over"), ("loose.pdf", "done"),
    ]  # fmt: skip
    assert manifest()[1] == {
        "name": "in/b",
        "source": str(Path("in/b").absolute()),
        "status": "flagged",
        "markdown": "in/b.md",
        "sha256": hashlib.sha256(document(2)).hexdigest(),
        "model": "reader",
        "pages": 2,
        "flagged": [{"page": 2, "outcome": "repetition", "doubts": []}],
    }
    Path("in/c.pdf").unlink()
    lines = Path("out", MANIFEST).read_text().replace("\n", "\r\n")
    Path("out", MANIFEST).write_text(f"\ufeff{lines}\r\n[1]\r\n{{")
    ocr("in")
    assert [name for name, _ in statuses()] == ["in/a.pdf", "in/b", "in/d.txt", "loose.pdf"]


def test_results_whose_source_has_gone_are_reported_and_pruned_on_request(ocr, script):
    script.answers[0] = FIGURE
    for name in ("in/stays", "in/sub/gone", "in/edited", "in/noted", "disk/a", "other/a"):
        put(f"{name}.pdf", document(1))
    Path("in/linked").symlink_to("../disk")
    ocr("in", "other", "--boxes", "--no-headers")
    put("out/in/edited.pdf.md", b"Corrected")
    put("out/in/noted.pdf.pages/mine.txt", b"Notes")
    put("out/in/mine.md", b"Notes")
    put("out/in/mine.pages/source.json", b"[]")
    for name in ("in/sub", "disk", "other"):
        shutil.rmtree(name)
    for name in ("in/edited.pdf", "in/noted.pdf"):
        Path(name).unlink()
    before = contents("out")
    status, said = ocr("in", "--no-headers")
    assert (status, contents("out")) == (0, before)
    assert said.endswith(
        "3 results whose source has gone (--prune removes them):\n"
        "  out/in/edited.pdf.md\n  out/in/noted.pdf.md\n  out/in/sub/gone.pdf.md\n"
    )
    assert ("in/sub/gone.pdf", "source_gone") in statuses()

    said = ocr("in", "--no-headers", "--prune")[1]
    assert contents("out") == {name: data for name, data in before.items() if "gone" not in name}
    assert not Path("out/in/sub").exists() and "in/sub/gone.pdf" not in dict(statuses())
    assert "edited.pdf.md: kept. It has been edited." in said
    assert "noted.pdf.md: kept. out/in/noted.pdf.pages/mine.txt is not a result." in said
    assert "gone.pdf.md: removed" in said


def test_files_given_by_name_have_orphans_only_in_their_own_folder(ocr):
    ocr(*(put(name, document(1)) for name in ("in/a.pdf", "in/b.pdf", "disk/c.pdf")))
    Path("in/b.pdf").unlink()
    shutil.rmtree("disk")
    assert ocr("in/a.pdf", "--prune")[1].endswith("has gone:\n  out/b.pdf.md: removed\n")
    assert statuses() == [("a.pdf", "done"), ("c.pdf", "done")]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_changed_file_is_read_again_after_the_archive_has_moved(ocr, script, move):
    script.answers[1] = FIGURE
    put("old/in/a.pdf", document(2))
    put("old/in/z/same.pdf", document(1))
    ocr("old/in")
    before = contents("out/in")
    move("old", "new")
    put("new/in/a.pdf", document(1))
    status, said = ocr("new/in")
    assert (status, script.asked) == (0, [0])
    assert Path("out/in/a.pdf.md").read_text() == joined("Page 0")
    assert "that is now in out/in/a.pdf.pages/earlier-1" in said
    assert contents("out/in/a.pdf.pages/earlier-1") == {
        name: data for name, data in before.items() if name.startswith("a.pdf")
    }
    assert ocr("new/in") == (0, "2 of 2 files in out: 0 pages read, 2 kept from an earlier run.\n")


def test_headers_go_and_come_back_without_reading_again(ocr, script):
    script.answers[0] = "".join(
        region(kind, "Page 0", (100, 100 + 200 * n, 900, 250 + 200 * n))
        for n, kind in enumerate(["header", "title", "text", "footer"])
    )
    ocr(put("a.pdf", document(1)), "--no-headers")
    assert Path("out/a.pdf.md").read_text() == joined("# Page 0\n\nPage 0")
    assert (ocr("a.pdf")[0], script.asked) == (0, [])
    assert Path("out/a.pdf.md").read_text() == joined("Page 0\n\n# Page 0\n\nPage 0\n\nPage 0")
    assert not list(Path("out").rglob("edited-*"))


def test_a_page_in_doubt_is_listed_and_drawn_and_not_read_again(ocr, script):
    ocr(put("a.pdf", document(1)))
    stored = Path("out/a.pdf.pages/0001.json")
    doubt = {"status": "doubt", "kind": "missing_text", "message": "A line is missing."}
    doubt |= {"top_left_x": 20, "top_left_y": 120, "bottom_right_x": 200, "bottom_right_y": 180}
    page = json.loads(stored.read_text()) | {"finish_reason": "error", "outcome": "doubt"}
    stored.write_text(json.dumps(page | {"findings": [doubt]}))
    status, said = ocr("a.pdf", "--boxes")
    assert (status, script.asked) == (3, [])
    assert said.endswith("  a.pdf, page 1: in doubt. A line is missing.\n")
    assert manifest()[0]["flagged"][0]["doubts"] == ["A line is missing."]
    with Image.open("out/a.pdf.pages/0001-boxes.png") as boxes:
        assert boxes.getpixel((199, 150)) == ImageColor.getrgb(overlay.FINDING_COLOURS["doubt"])


@needs_libreoffice
def test_an_office_file_is_converted_once(frontend, ocr, script):
    converter = frontend.front.state.gateway.office
    put("in/a.docx", office.docx(*(f"Page {index}" for index in range(6))))
    with mock.patch.object(converter, "_convert", wraps=converter._convert) as convert:
        assert ocr("in", "--boxes")[0] == 0
        assert len(list(Path("out").rglob("*-boxes.png"))) == 6
        Path("out/in/a.docx.pages/0005.json").unlink()
        Path("out/in/a.docx.md").unlink()
        assert (ocr("in")[0], script.asked, convert.call_count) == (0, [4], 1)
    assert Path("out/in/a.docx.md").read_text() == joined(*(f"Page {index}" for index in range(6)))


def test_without_libreoffice_only_the_office_file_fails(ocr, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, said = ocr(put("a.xlsx", office.xlsx("One")), put("b.pdf", document(1)))
    assert (status, statuses()) == (1, [("a.xlsx", "failed"), ("b.pdf", "done")])
    assert "a.xlsx: Reading XLSX needs LibreOffice (Debian's libreoffice-calc)" in said
