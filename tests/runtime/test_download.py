"""The head start on the weights, by the hub's real client from a stand-in on loopback."""

import os
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer

import pytest

from galley.server.runtime.download import weight_files
from tests.recipes.test_hub import REPO, Handler

PROGRAM = """
import argparse, sys
from galley.server.runtime import download

download.REPORT_SECONDS = 0.02
model, load_format, *flags = sys.argv[1:]
parsed = download._FLAGS | {"model": model, "load_format": load_format}
download.Download([model, *flags]).finish(argparse.Namespace(**parsed))
"""
INDEX = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}


class Slow(Handler):
    def do_GET(self):
        time.sleep(0.2 if self.path.endswith(".safetensors") else 0)
        super().do_GET()


@pytest.fixture
def fetch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as hub:
        hub.mirror, hub.commit, hub.faults, hub.asked = False, "a" * 40, {}, []
        hub.files = {f"{name}.safetensors": b"w" for name in ("one", "two", "unused")}
        hub.files |= {"model.safetensors.index.json": INDEX, "model.bin": b"w"}
        hub.files["main"] = {"id": REPO, "sha": hub.commit}  # the revision's own page
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "_GALLEY_CUES": "1"}

        def run(*words):
            command = [sys.executable, "-c", PROGRAM, *words]
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
            assert done.returncode == 0, done.stderr
            weights = tmp_path.glob("hub/*/snapshots/*/*")
            return sorted(path.name for path in weights if path.suffix != ".json"), done.stdout

        yield run
        hub.shutdown()


def test_only_the_weights_that_will_load_are_fetched_once_with_progress(fetch):
    weights, cues = fetch(REPO, "auto", "--max-model-len", "8")

    assert weights == ["one.safetensors", "two.safetensors"]
    assert f"phase Downloading {REPO}" in cues
    assert "MB downloaded" in cues
    assert "MB downloaded" not in fetch(REPO, "auto")[1]


@pytest.mark.parametrize(
    "words",
    [(REPO, "dummy", "--load_format=dummy"), (REPO, "dummy"), ("maker/unknown", "auto")],
    ids=["flag", "recipe", "unknown"],
)
def test_nothing_is_fetched_that_would_not_be_loaded(fetch, words):
    assert fetch(*words)[0] == []


def test_without_an_index_the_top_folder_counts_and_mistrals_format_comes_first():
    names = ["model.safetensors", "original/model.safetensors", "config.json"]

    assert weight_files(names, None) == ["model.safetensors"]
    assert weight_files([*names, "consolidated.safetensors"], INDEX) == ["consolidated.safetensors"]
