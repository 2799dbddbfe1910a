import math
import os
import platform
import shutil
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_visible_memory_node

from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch

# vLLM would take most of the machine's memory.
CACHE_GIB = 2
# Up to this hidden size, float32's speed is worth twice the memory.
SMALL_MODEL_WIDTH = 1024


class Cpu(Feature):
    for_any_model = True

    def configure(self, launch: Launch) -> None:
        if not current_platform.is_cpu():
            return
        if launch.args.kv_cache_memory_bytes is None:
            launch.environment("VLLM_CPU_KVCACHE_SPACE", str(CACHE_GIB), "Galley's CPU default")
        ours = _avoid_compiling(launch)
        _choose_dtype(launch)
        _avoid_rotary_kernel(launch)
        _share_cores(launch)
        kernels = launch.settings.kernels
        launch.enable(
            self.name, eager=launch.args.enforce_eager, fused=ours and kernels, top_p=kernels
        )

    def install_worker(self, options: Options) -> None:
        from . import eager, fixes, top_p

        fixes.install()
        if options["eager"]:
            # vLLM would still compile some functions, each in the first request that needs it.
            torch._dynamo.config.disable = True
        if options["fused"]:
            eager.install()
        if options["top_p"]:
            top_p.install()

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        from . import fixes

        return fixes.report(worker.model_runner)

    def expected_calls(self, worker: Any) -> list[Any]:
        from . import fixes

        config = worker.vllm_config
        samples = config.model_config.runner_type == "generate"
        return [fixes.sample_tokens] if samples and not config.use_v2_model_runner else []


def _avoid_compiling(launch: Launch) -> bool:
    """Whether Galley, and not the operator, has chosen eager mode."""
    args = launch.args
    if args.enforce_eager:
        return False
    if shutil.which(os.environ.get("CXX", "g++")) is None:
        launch.set("enforce_eager", True, "there is no C++ compiler for torch.compile", log=True)
        return True
    named = launch.given | launch.recipe.engine.keys()
    if named & {"enforce_eager", "optimization_level"} or args.compilation_config.mode is not None:
        return False
    launch.set("enforce_eager", True, "on the CPU, torch.compile would take minutes at every start")
    return True


def _choose_dtype(launch: Launch) -> None:
    config = launch.checkpoint.text_config
    # vLLM's CPU kernel for linear attention takes only bfloat16.
    if "linear_num_key_heads" in config or "linear_attention" in (config.get("layer_types") or ()):
        return
    small = config.get("hidden_size", math.inf) <= SMALL_MODEL_WIDTH
    plain = "quantization_config" not in launch.checkpoint.config and not launch.args.quantization
    emulated = platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
    if small and plain and emulated and launch.args.dtype == "auto":
        launch.set("dtype", "float32", "this CPU has no bfloat16 unit, and the model is small")


def _avoid_rotary_kernel(launch: Launch) -> None:
    ops = launch.args.compilation_config.custom_ops
    if launch.checkpoint.text_config.get("kv_lora_rank") and not any("rotary" in op for op in ops):
        ops.append("-rotary_embedding")
        reason = "vLLM's CPU kernel rotates latent attention's heads by the wrong positions"
        launch.note("engine.custom_ops", list(ops), reason)


def _share_cores(launch: Launch) -> None:
    """vLLM wants a NUMA node for each worker, and pins every data-parallel rank to the first."""
    args = launch.args
    width = args.tensor_parallel_size * args.pipeline_parallel_size
    workers = max(width * args.data_parallel_size // args.nnodes, 1)
    if args.data_parallel_size == 1 and workers <= len(get_visible_memory_node()):
        return
    reason = "several workers share this machine's cores"
    launch.environment("VLLM_CPU_OMP_THREADS_BIND", "nobind", reason)
    if args.data_parallel_size_local is not None and args.nnodes == 1:
        workers = max(width * args.data_parallel_size_local, 1)
    threads = max(len(os.sched_getaffinity(0)) // workers, 1)
    launch.environment("OMP_NUM_THREADS", str(threads), reason)
