"""Anchored attention in plain torch: the kernel's specification, and what a CPU serves with."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from galley.kernels.anchored_attention.batch import Batch


def visible(query: torch.Tensor, key: torch.Tensor, anchor: int, window: int) -> torch.Tensor:
    """Which key positions each query position sees: [queries, keys]. The window counts itself."""
    distance = query[:, None] - key[None, :]
    return (distance >= 0) & ((key < anchor)[None, :] | (distance < window))


def anchored_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    out: torch.Tensor,
    batch: Batch,
    scale: float,
) -> None:
    """Write attention to `out`, computed in float32. Keys that no query sees are not read.

    query, out: [tokens, heads, head size]. Caches: [blocks, block size, KV heads, head size].
    """
    block_size, device = key_cache.shape[1], query.device
    starts = batch.query_starts.tolist()
    rows = zip(batch.seq_lens.tolist(), batch.anchors.tolist(), batch.block_table, strict=True)
    for seq, (length, anchor, table) in enumerate(rows):
        start, end = starts[seq], starts[seq + 1]
        if start == end:
            continue
        first = length - (end - start)
        gap = max(0, first - batch.window + 1 - anchor)
        positions = torch.arange(length - gap, device=device)
        positions[anchor:] += gap
        slots = table[positions // block_size], positions % block_size
        mask = visible(torch.arange(first, length, device=device), positions, anchor, batch.window)
        q, k, v = (
            tensor.float().transpose(0, 1)[None]
            for tensor in (query[start:end], key_cache[slots], value_cache[slots])
        )
        result = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[start:end] = result[0].transpose(0, 1)
