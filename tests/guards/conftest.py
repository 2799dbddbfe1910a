import contextlib
import os

import pytest

from tests.guards.harness import file_server, running


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("GALLEY_") or name == "VLLM_API_KEY":
            monkeypatch.delenv(name)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(running(*flags))


@pytest.fixture
def site():
    with file_server() as server:
        yield server
