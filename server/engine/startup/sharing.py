"""One of several models tells the front what it needs, and waits for its share of the machine."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info

from galley.recipes import Checkpoint
from galley.server.core import cues, shares
from galley.server.core.shares import Need, Share
from galley.server.engine.base.launch import Launch

POLL_SECONDS = 0.05
_ORIGIN = "divided among the models"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "consolidated.safetensors")


def take_share(launch: Launch, model_config: Any) -> None:
    """On a GPU it also waits for its turn to load."""
    socket, need = Path(str(launch.settings.uds)), _need(launch, model_config)
    shares.publish(shares.need_file(socket), need)
    if need.gpus:
        cues.send("phase", "Waiting for its turn on the GPU")
    while (granted := shares.read(shares.share_file(socket))) is None:
        time.sleep(POLL_SECONDS)
    share = Share(**granted)
    if need.gpus:
        if share.utilization != need.utilization:
            launch.set("gpu_memory_utilization", share.utilization, _ORIGIN)
        if need.devices is None and need.gpus > need.workers:
            launch.set("device_ids", share.devices, _ORIGIN)
        return
    # vLLM would bind every model's threads to the same cores.
    _set_variable(launch, "VLLM_CPU_OMP_THREADS_BIND", "nobind")
    _set_variable(launch, "OMP_NUM_THREADS", str(share.threads))
    if need.cache_bytes is None:
        _set_variable(launch, "VLLM_CPU_KVCACHE_SPACE", str(share.cache_gib))


def _need(launch: Launch, model_config: Any) -> Need:
    args = launch.args
    parts = args.tensor_parallel_size * args.pipeline_parallel_size
    workers, devices = parts * args.data_parallel_size, args.device_ids
    if current_platform.is_cpu():
        node = get_memory_node_info(get_allowed_cpu_list()[0].numa_node)
        gpus, memory = 0, node.available_memory
    else:
        gpus = torch.accelerator.device_count()
        memory = min(map(current_platform.get_device_total_memory, range(gpus)))
        if not devices and (workers > parts or args.distributed_executor_backend == "ray"):
            devices = list(range(workers))  # vLLM places these itself.
    stored = None if args.load_format == "dummy" else _stored_bytes(launch.checkpoint)
    return Need(
        weights=(stored or _estimated_bytes(launch.checkpoint)) // parts,
        has_cache=model_config.attn_type != "encoder_only",
        memory=memory,
        gpus=gpus,
        workers=workers,
        devices=devices,
        utilization=args.gpu_memory_utilization,
        is_own="gpu_memory_utilization" in launch.recipe.engine.keys() - launch.given,
        cache_bytes=args.kv_cache_memory_bytes,
    )


def _stored_bytes(checkpoint: Checkpoint) -> int | None:
    if os.path.isfile(checkpoint.name):  # GGUF
        return os.path.getsize(checkpoint.name)
    for name in _WEIGHTS:
        if path := checkpoint.path(name):
            return path.stat().st_size
        if path := checkpoint.path(f"{name}.index.json"):
            return int(json.loads(path.read_bytes()).get("metadata", {}).get("total_size", 0))
    return None


def _estimated_bytes(checkpoint: Checkpoint) -> int:
    """A plain transformer of these sizes, in 16 bits."""

    def size(*names: str) -> int:
        values = map(checkpoint.text_config.get, names)
        return next((value for value in values if isinstance(value, int) and value), 1)

    width, experts = (
        size("hidden_size"),
        size("n_routed_experts", "num_experts", "num_local_experts"),
    )
    inner = experts * size("moe_intermediate_size", "intermediate_size")
    layers = size("num_hidden_layers") * width * (4 * width + 3 * inner)
    return 2 * (layers + 2 * width * size("vocab_size"))


def _set_variable(launch: Launch, name: str, value: str) -> None:
    """It replaces Galley's default, but not the operator's value."""
    if launch.decisions.get(f"environment.{name}", (None, "environment"))[1] != "environment":
        del os.environ[name]
    launch.environment(name, value, _ORIGIN)
