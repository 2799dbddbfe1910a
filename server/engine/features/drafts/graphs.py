"""Full CUDA graphs for each length of draft.

vLLM has them for one length at each batch size. Here acceptance decides the length too.
"""

import bisect
from typing import Any

from vllm.config.compilation import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, ModelCudaGraphManager

from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import lengths

# Batch sizes with drafts. They are fewer than vLLM's, since each is captured at four lengths.
_REQUESTS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))


def install() -> None:
    wrap(ModelCudaGraphManager, "_init_candidates", _for_each_length)


def shapes(sizes: list[int], max_requests: int, widest: int) -> list[tuple[int, int]]:
    """(requests, tokens of each) for every graph. `sizes` are those that vLLM would capture."""
    found = []
    for length in lengths.LENGTHS:
        most = min(max_requests, widest // (length + 1) if length else max(sizes))
        counts = {count for count in (_REQUESTS if length else sizes) if count < most} | {most}
        found += [(count, length + 1) for count in counts if count]
    return sorted(found, key=lambda shape: shape[0] * shape[1])


def _for_each_length(stock: Any, manager: ModelCudaGraphManager) -> None:
    stock(manager)
    mode, config = manager.cudagraph_mode, manager.vllm_config
    sizes = config.compilation_config.cudagraph_capture_sizes
    if not (sizes and mode.separate_routine() and mode.decode_mode() == CUDAGraphMode.FULL):
        return
    graphs = [
        BatchExecutionDescriptor(
            CUDAGraphMode.FULL, requests * each, requests, each, num_active_loras=loras
        )
        for requests, each in shapes(sizes, manager.max_num_reqs, lengths.widest_step(config))
        for loras in manager.lora_capture_cases
    ]
    manager._capture_descs[CUDAGraphMode.FULL] = graphs[::-1]
    # A batch takes the first candidate that fits it: the smallest graph of its length.
    for loras in manager.lora_capture_cases:
        ours = [graph for graph in graphs if graph.num_active_loras == loras]
        for tokens in range(1, max(sizes) + 1):
            wide_enough = ours[bisect.bisect_left(ours, tokens, key=lambda g: g.num_tokens) :]
            smallest = {graph.uniform_token_count: graph for graph in wide_enough[::-1]}
            candidates = manager._candidates.setdefault((tokens, loras), [])
            mixed = [graph for graph in candidates if graph.cg_mode != CUDAGraphMode.FULL]
            candidates[:] = [*smallest.values(), *mixed]
