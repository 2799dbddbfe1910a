import argparse

import pytest

from galley.server.cli import ocr as command
from tests.ocr.conftest import frontend, script  # noqa: F401
from tests.ocr.script import KEY


@pytest.fixture
def ocr(frontend, script, tmp_path, monkeypatch, capsys):  # noqa: F811
    """Runs the command in `tmp_path`, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GALLEY_API_KEY", KEY)

    def run(*words):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        script.asked.clear()
        status = command.run(parser.parse_args(["--url", frontend.url, "--out", "out", *words]))
        return status, "".join(capsys.readouterr())

    return run
