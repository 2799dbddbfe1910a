"""Which files of an archive are read, and what is said of the others."""

import os
from pathlib import Path

import pytest

from galley.server.ocr_client.inputs import find_inputs
from support.ocr import office, pages
from tests.documents import files
from tests.ocr.script import document
from tests.ocr_client.folders import put


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found():
    return {str(item.name): item.passed_over for item in find_inputs([Path("in")])}


def test_a_file_is_told_by_its_bytes():
    picture, other = pages.picture(files.card()), "not a PDF, an image or an Office file"
    expected = {
        put("in/no suffix", document(1)): None,
        put("in/marked.dat", b"\xef\xbb\xbf\r\n" + document(1)): None,
        put("in/scan.001", pages.saved(picture, "TIFF")): None,
        put("in/scan.jpx", pages.saved(picture, "JPEG2000")): None,
        put("in/letter.bak", office.docx("Dear")): None,
        put("in/empty.PDF", b""): None,  # It is to fail, not to go unnoticed.
        put("in/cars.txt", b"BMW, and a file that begins with %PDF-1.7"): other,
        put("in/all.zip", office.zipped({"a.pdf": document(1)})): other,
        put("in/cut.zip", b"PK\3\4"): other,
        put("in/old.doc", b"\xd0\xcf\x11\xe0"): "save it as DOCX, PPTX, XLSX or PDF",
        put("in/~$letter.docx", b"owner"): "hidden",
    }
    put("in/.git/a.pdf", document(1))
    os.mkfifo("in/pipe")
    assert found() == expected | {"in/.git": "hidden", "in/pipe": "not a regular file"}


def test_linked_folders_are_followed_once_and_loops_end():
    for name in ("in/real/a.pdf", "disk/b.pdf", "disk2/c.pdf", "beside.pdf"):
        put(name, document(1))
    for link, target in {
        "in/alias": "real",
        "in/linked": "../disk",
        "in/linked again": "../disk",
        "in/real/up": "..",
        "in/above": "..",
        "in/itself": "itself",
        "in/unmounted": "../nowhere",
        "disk/on": "../disk2",
        "disk2/back": "../disk",
    }.items():
        Path(link).symlink_to(target)
    assert found() == {
        "in/real/a.pdf": None,
        "in/linked/b.pdf": None,
        "in/linked/on/c.pdf": None,
        "in/alias": "the same folder as in/real",
        "in/linked again": "the same folder as in/linked",
        "in/linked/on/back": "the same folder as in/linked",
        "in/real/up": "a link to a folder above it",
        "in/above": "a link to a folder above it",
        "in/itself": "a link to nothing",
        "in/unmounted": "a link to nothing",
    }
