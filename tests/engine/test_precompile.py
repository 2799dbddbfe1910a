"""Without a GPU, Triton compiles for Hopper through a driver that has no device."""

import os
import subprocess
import sys

SCRIPT = """
import threading
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from galley.server.engine.base import precompile as module

if not (on_gpu := torch.cuda.is_available()):
    module.HAS_TRITON, module.current_platform = True, SimpleNamespace(is_cuda=lambda: True)
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
compilers = []
triton.knobs.compilation.listener = lambda **_: compilers.append(threading.current_thread())


@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


out, launch = torch.zeros(1, device="cuda" if on_gpu else "cpu"), triton.JITFunction.run
wait = module.precompile(lambda: [fill[(1,)](out, value) for value in (1, 2, 2, 3)])
assert triton.JITFunction.run is launch
fill.warmup(out, 4, grid=(1,))
wait()
assert [each is threading.main_thread() for each in compilers].count(False) == 3
assert len(compilers) == 4
assert not any(each.is_alive() for each in compilers if each is not threading.main_thread())
assert out.item() == 0

fill.run(out, 3, grid=(1,), warmup=not on_gpu)
assert (len(compilers), out.item()) == (4, 3 if on_gpu else 0)
"""


def test_kernels_compile_in_threads_and_none_runs(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
