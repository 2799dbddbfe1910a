"""Scans for a text model, read by a stand-in for the OCR model's server on a Unix socket."""

import asyncio
import json
import re
import socketserver
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from galley.server.core import peers, shares
from galley.server.core.request import ApiRequest
from galley.server.documents.scans import HEADER, Scans
from galley.server.documents.text import PageText
from tests.http.harness import refusal

SCAN, TYPED = PageText("", "scan"), PageText("Typed")


class Reader(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["content-length"])).decode()
        asked = json.loads(f"[{re.search(r'pages.{5}([0-9,]+)', form, re.DOTALL)[1]}]")
        self.server.asked.append(asked)
        outcomes = {index: self.server.outcomes.get(index, "stop") for index in asked}
        pages = [
            {"index": i, "markdown": f"Page {i}", "finish_reason": outcome, "outcome": outcome}
            for i, outcome in outcomes.items()
        ]
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"pages": pages}).encode())


@pytest.fixture
def reader():
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.UnixStreamServer(f"{folder}/0.sock", Reader) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.asked, server.outcomes, server.folder = [], {}, Path(folder)
        shares.publish(server.folder / peers.FILE, [peers.Peer("eyes", f"{folder}/0.sock", "ocr")])
        (server.folder / "scan").write_text("scan")
        server.scans = Scans(peers.Peers(f"{folder}/1.sock"))
        yield server
        server.shutdown()


def read(reader, pages, owner="", context=None, **body):
    request = ApiRequest("id", body, owner=owner)
    work = reader.scans.read(request, context, reader.folder / "scan", pages)
    texts = [page.text for page in asyncio.run(asyncio.wait_for(work, 30))]
    return texts, request.reply_headers.get(HEADER)


def test_only_scanned_pages_are_read_and_once_for_each_owner(reader):
    for owner in "aab":
        assert read(reader, [SCAN, TYPED, SCAN], owner) == (["Page 0", "Typed", "Page 2"], None)
    assert reader.asked == [[0, 2], [0, 2]]


def test_flagged_pages_are_reported_and_a_failed_one_is_tried_again(reader):
    reader.outcomes = {0: "repetition", 2: "error"}
    assert read(reader, [SCAN] * 3)[1] == "1, 3"
    reader.outcomes = {}
    assert read(reader, [SCAN] * 3)[1] == "1"
    assert reader.asked == [[0, 1, 2], [2]]


def test_a_scan_that_cannot_fit_is_refused_before_it_has_all_been_read(reader):
    with refusal("context_length_exceeded"):
        read(reader, [SCAN] * 100, context=10)
    assert list(map(len, reader.asked)) == [8, 16]
    assert read(reader, [SCAN] * 100, context=10, truncation="auto")[0][-1] == "Page 99"


@pytest.mark.parametrize(
    ("gone", "code", "cause"),
    [("0.sock", "model_unavailable", "eyes has failed"), (peers.FILE, "unavailable", "loading")],
)
def test_an_ocr_model_that_is_down_or_loading_is_a_503(reader, gone, code, cause):
    (reader.folder / gone).unlink()
    with refusal(code, 503) as caught:
        read(reader, [SCAN])
    assert cause in caught.value.message
