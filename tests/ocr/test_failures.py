"""Files and parsers that fail, and clients that leave."""

import itertools
import os
import socket
import tempfile

import pytest

from galley.server.documents.pool import WorkerError
from galley.server.ocr import reading
from support.ocr import pages
from tests.documents import files
from tests.ocr.requests import outcomes
from tests.ocr.script import STALL, document, until


def test_a_page_that_cannot_be_drawn_is_flagged_among_the_others(upload):
    poster = files.card(size=(14_400, 14_400))
    good, (reason, markdown) = outcomes(upload(pages.pdf([files.card(), poster])))
    assert (good, reason) == (("stop", "Page 0"), "error")
    assert markdown.startswith("<!-- truncated: error: The page measures 200x200 inches")
    assert upload(pages.pdf([poster])).status_code == 413


def test_a_file_that_crashes_every_worker_is_given_up_on(frontend, upload, monkeypatch):
    workers, crashes = frontend.front.state.ocr.workers, itertools.count()
    run = workers.run

    async def crash(function, *arguments):
        if function.__name__ == "prepare":
            next(crashes)
            raise WorkerError("it crashed the renderer")
        return await run(function, *arguments)

    monkeypatch.setattr(workers, "run", crash)
    reply = upload(document(30))
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_document")
    assert next(crashes) <= reading.MAX_WORKER_FAILURES + 8


@pytest.mark.parametrize("cause", ["ValueError", "the parser did not finish"])
def test_a_bug_in_a_parser_is_not_blamed_on_the_file(frontend, upload, monkeypatch, cause):
    workers = frontend.front.state.ocr.workers
    run = workers.run

    async def fail_on_page_0(function, *arguments):
        if function.__name__ == "parse" and "Page 0" in arguments[1]:
            return await (run(int, "x") if cause == "ValueError" else run(os._exit, 1))
        return await run(function, *arguments)

    monkeypatch.setattr(workers, "run", fail_on_page_0)
    reply = upload(document(1))
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "internal_error")
    (reason, markdown), other = outcomes(upload(document(2)))
    assert (reason, other) == ("error", ("stop", "Page 1"))
    assert f"internal error in Galley ({cause})" in markdown


def test_a_client_that_leaves_frees_all_its_work(frontend, upload, script, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    width = min(frontend.front.state.ocr.max_pages, 28)
    script.answers = dict.fromkeys(range(2, 30), STALL)
    request = frontend.http.build_request("POST", "/v1/ocr", files={"file": document(30)})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", frontend.port)) as connection:
        connection.sendall(f"POST /v1/ocr HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        until(lambda: len(script.asked) == 2 + width)
        assert len(list(tmp_path.iterdir())) == 1
    until(lambda: not frontend.core.running and not frontend.front.admission.in_flight)
    assert (len(script.asked), script.most_at_once) == (2 + width, width)
    assert not list(tmp_path.iterdir())
    script.answers = {}
    assert len(outcomes(upload(document(8)))) == 8
