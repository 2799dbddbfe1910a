import os
import shutil
import signal

import pytest
from hypothesis import settings

HAS_GPU = shutil.which("nvidia-smi") is not None and os.path.exists("/dev/nvidiactl")
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would too.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("galley", derandomize=True, deadline=None, database=None)
settings.load_profile("galley")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
