"""Compiles Triton kernels side by side. Triton itself compiles each alone, at its first launch."""

import contextlib
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from galley.server.engine.base.patching import patch


def precompile(work: Callable[[], object]) -> Callable[[], object]:
    """Call `work`, but compile in threads what it would launch. Returns the wait for them.

    No Triton kernel runs, so `work` must not index with a kernel's output, nor autotune.
    """
    threads = envs.VLLM_TRITON_JIT_WARMUP_NUM_THREADS
    # AMD's compiler is not safe in threads.
    if not (HAS_TRITON and current_platform.is_cuda()) or threads < 2:
        return lambda: None
    from triton import AsyncCompileMode, JITFunction

    def compile_only(*args: Any, **keywords: Any) -> Any:
        return launch(*args, **keywords | {"warmup": True})

    # The mode stays in this context, so that other kernels meanwhile compile and run as usual.
    context, stack = contextvars.copy_context(), contextlib.ExitStack()
    pool = stack.enter_context(ThreadPoolExecutor(threads, "triton"))
    context.run(stack.enter_context, AsyncCompileMode(pool))
    launch = patch(JITFunction, "run", compile_only)
    try:
        context.run(work)
    finally:
        patch(JITFunction, "run", launch)
    return lambda: context.run(stack.close)
