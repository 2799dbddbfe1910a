"""Step advance in plain torch. This is the specification of `kernel.py`."""

import torch

from galley.kernels.step_advance.buffers import NO_SLOT, CacheMap, DraftBuffers


def begin(
    buffers: DraftBuffers,
    cache: CacheMap | None,
    verified_lens: torch.Tensor,
    rejected: torch.Tensor,
) -> None:
    n = len(rejected)
    buffers.seq_lens[:n] = verified_lens[:n] - rejected
    buffers.seq_lens[n:] = 0
    starts = buffers.query_start_loc
    starts[:] = torch.arange(len(starts), device=starts.device).clamp(max=n)
    buffers.row_steps.fill_(1)
    buffers.step.fill_(1)
    if cache is not None:
        cache.slots.fill_(NO_SLOT)
    _move_on(buffers, cache, buffers.drafts[:n, 0])


def advance(
    buffers: DraftBuffers,
    cache: CacheMap | None,
    tokens: torch.Tensor,
    hidden: torch.Tensor,
    draft_length: int,
) -> None:
    n, step = len(tokens), int(buffers.row_steps[0])
    buffers.drafts[:n, step] = tokens
    if step + 1 < draft_length:
        buffers.row_steps[:n] += 1
        buffers.step.fill_(step + 1)
        buffers.hidden[:n] = hidden[:n]
        _move_on(buffers, cache, tokens)


def _move_on(buffers: DraftBuffers, cache: CacheMap | None, tokens: torch.Tensor) -> None:
    n = len(tokens)
    buffers.input_ids[:n] = tokens
    buffers.sample_positions[:n] += 1
    buffers.seq_lens[:n] = (buffers.seq_lens[:n] + 1).clamp(max=buffers.max_model_len)
    positions = (buffers.positions[:n] + 1).clamp(max=buffers.max_model_len - 1)
    buffers.positions[:n] = positions
    if cache is None:
        return
    rows = cache.table_rows[:n]
    for slots, table, size in zip(cache.slots, cache.tables, cache.block_sizes, strict=True):
        if size:
            blocks = table[rows.clamp(min=0), positions // size].long()
            slots[:n] = torch.where(rows >= 0, blocks * size + positions % size, NO_SLOT)
