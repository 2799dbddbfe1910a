"""What vLLM needs in order to run in a copy of this process. Importing this imports all of it."""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from vllm import envs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from galley.server.engine.base.patching import patch
from galley.server.engine.startup import start  # noqa: F401

_CUDA_NOT_INITIALIZED = 3
_OPERATORS_CORES = os.environ.get("GOMP_CPU_AFFINITY")


def obstacle() -> str | None:
    """Why a copy of this process could not run the engine."""
    if current_platform.is_cpu():
        return None
    if not current_platform.is_cuda():
        return "only the CPU and CUDA are known to allow it"
    if envs.VLLM_ENABLE_CUDA_COMPATIBILITY:
        return "CUDA's compatibility libraries load only in a new process"
    # torch knows only of its own calls to the driver.
    count = ctypes.c_int()
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) != _CUDA_NOT_INITIALIZED:
        return "a library has initialised CUDA"
    return None


def settled(name: str) -> bool:
    """Whether a copy can follow a change of this variable, which is read only at a start."""
    if name == "LD_PRELOAD":  # vLLM adds torch's own OpenMP.
        loaded = Path("/proc/self/maps").read_text()
        paths = os.environ.get(name, "").replace(":", " ").split()
        return all(os.path.realpath(path) in loaded for path in paths)
    return name in ("OMP_NUM_THREADS", "GOMP_CPU_AFFINITY")


def adapt() -> None:
    """In a new copy: do what OpenMP would have done as it loaded."""
    # vLLM's own value is a plain list. An operator's was there when OpenMP loaded.
    if (cores := os.environ.get("GOMP_CPU_AFFINITY")) and cores != _OPERATORS_CORES:
        os.sched_setaffinity(0, map(int, cores.split()))
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(threads):
        torch.set_num_threads(int(threads))


def inspect_models_in_a_copy() -> None:
    """vLLM starts a new Python to look at a model's class, unless its cache knows the class."""
    patch(registry, "_run_in_subprocess", _in_another_process)


def _in_another_process(function: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, cloudpickle.dumps(function)).result()


def _call(function: bytes) -> Any:
    load_general_plugins()
    return cloudpickle.loads(function)()
