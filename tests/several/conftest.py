import contextlib
import os
import sys
from pathlib import Path

import pytest

from support.serving import eventually, free_port, run

CHAT, EMBED, OCR = "fake/chat", "fake/embed", "fake/ocr"
KEY, OTHER_KEY, ORIGIN = "first-key", "second-key", "https://app.test"
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def fakes(folder, *words, **options):
    port = free_port()
    command = [sys.executable, "-m", "tests.several.fake", "front", *words, "--port", port]
    env = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT)))}
    with run(command, port, env=env, cwd=folder, **options) as server:
        server.folder = folder
        server.http.timeout = 30
        yield server


def in_flight(server, model):
    return server.metric("galley_requests_in_flight", model_name=model)


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    flags = ["--api-key", KEY, OTHER_KEY, "--allowed-origins", ORIGIN, "--limit=queue=4"]
    flags += ["--limit=body_bytes=2M", "--limit=write_seconds=1"]
    with fakes(tmp_path_factory.mktemp("fakes"), OCR, CHAT, EMBED, *flags, api_key=KEY) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    (shared.folder / "broken").unlink(missing_ok=True)
    eventually(lambda: shared.http.get("/health/models").is_success)
    eventually(lambda: shared.metric("galley_front_requests_in_flight") == 0)
    (shared.folder / "go").unlink(missing_ok=True)
