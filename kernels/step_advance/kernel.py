"""Step advance: everything between two forward passes of a draft layer, in one launch.

    input id = the token just drafted;   position += 1;   length += 1
    slot     = table[row, position // block size] * block size + position % block size

Position and length stop at the model's limit. Nothing is read on the host, and the step number
lives on the device, so one captured graph serves every step.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from galley.kernels.step_advance.buffers import CacheMap, DraftBuffers

_ROWS = 256
_MAX_HIDDEN_BLOCK = 8192


@triton.jit
def _store_slots(  # type: ignore[no-untyped-def]
    slots_ptr,
    tables,
    table_row,
    position,
    mask,
    SLOTS_STRIDE: tl.constexpr,
    TABLE_STRIDES: tl.constexpr,
    BLOCK_SIZES: tl.constexpr,
    GROUPS: tl.constexpr,
):
    # The tables arrive as arguments, not through a table of pointers: one load fewer to wait for.
    for group in tl.static_range(GROUPS):
        if BLOCK_SIZES[group] == 0:
            tl.store(slots_ptr + group * SLOTS_STRIDE, -1, mask=mask)
        else:
            real = table_row >= 0
            entry = table_row * TABLE_STRIDES[group] + position // BLOCK_SIZES[group]
            block = tl.load(tables[group] + entry, mask=real, other=0).to(tl.int64)
            slot = block * BLOCK_SIZES[group] + position % BLOCK_SIZES[group]
            tl.store(slots_ptr + group * SLOTS_STRIDE, tl.where(real, slot, -1), mask=mask)


@triton.jit(do_not_specialize=["num_reqs"])
def _begin_kernel(  # type: ignore[no-untyped-def]
    verified_lens_ptr,
    rejected_ptr,
    query_start_loc_ptr,
    num_reqs,
    input_ids_ptr,
    positions_ptr,
    seq_lens_ptr,
    sample_positions_ptr,
    drafts_ptr,
    step_ptr,
    row_steps_ptr,
    table_rows_ptr,
    slots_ptr,
    tables,
    MAX_LEN: tl.constexpr,
    DRAFTS_STRIDE: tl.constexpr,
    SLOTS_STRIDE: tl.constexpr,
    TABLE_STRIDES: tl.constexpr,
    BLOCK_SIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    MAX_REQS: tl.constexpr,
    MAX_SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = row < num_reqs
    token = tl.load(drafts_ptr + row * DRAFTS_STRIDE, mask=real)
    position = tl.minimum(tl.load(positions_ptr + row, mask=real, other=0) + 1, MAX_LEN - 1)
    sample_position = tl.load(sample_positions_ptr + row, mask=real)
    kept = tl.load(verified_lens_ptr + row, mask=real) - tl.load(rejected_ptr + row, mask=real)
    if GROUPS > 0:
        table_row = tl.load(table_rows_ptr + row, mask=real, other=-1)
        _store_slots(
            slots_ptr + row,
            tables,
            table_row,
            position,
            row < MAX_SLOTS,
            SLOTS_STRIDE,
            TABLE_STRIDES,
            BLOCK_SIZES,
            GROUPS,
        )
    tl.store(input_ids_ptr + row, token, mask=real)
    tl.store(positions_ptr + row, position, mask=real)
    tl.store(sample_positions_ptr + row, sample_position + 1, mask=real)
    # A graph is replayed for more rows than there are requests: the rest get empty queries.
    length = tl.where(real, tl.minimum(kept + 1, MAX_LEN), 0)
    tl.store(seq_lens_ptr + row, length, mask=row < MAX_REQS)
    tl.store(query_start_loc_ptr + row, tl.minimum(row, num_reqs), mask=row <= MAX_REQS)
    tl.store(row_steps_ptr + row, 1, mask=row < MAX_REQS)
    tl.store(step_ptr, 1, mask=tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["draft_length"])
def _advance_kernel(  # type: ignore[no-untyped-def]
    tokens_ptr,
    source_ptr,
    source_stride,
    hidden_ptr,
    hidden_stride,
    draft_length,
    input_ids_ptr,
    positions_ptr,
    seq_lens_ptr,
    sample_positions_ptr,
    drafts_ptr,
    step_ptr,
    row_steps_ptr,
    table_rows_ptr,
    slots_ptr,
    tables,
    MAX_LEN: tl.constexpr,
    DRAFTS_STRIDE: tl.constexpr,
    SLOTS_STRIDE: tl.constexpr,
    TABLE_STRIDES: tl.constexpr,
    BLOCK_SIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    step = tl.load(row_steps_ptr + row)
    token = tl.load(tokens_ptr + row)
    position = tl.minimum(tl.load(positions_ptr + row) + 1, MAX_LEN - 1)
    length = tl.minimum(tl.load(seq_lens_ptr + row) + 1, MAX_LEN)
    sample_position = tl.load(sample_positions_ptr + row)
    if GROUPS > 0:
        table_row = tl.load(table_rows_ptr + row)
    # Every warp must have read the step before one of them raises it.
    tl.debug_barrier()
    tl.store(drafts_ptr + row * DRAFTS_STRIDE + step, token)
    if step + 1 < draft_length:
        for start in tl.static_range(0, HIDDEN, BLOCK):
            column = start + tl.arange(0, BLOCK)
            values = tl.load(source_ptr + row * source_stride + column, mask=column < HIDDEN)
            tl.store(hidden_ptr + row * hidden_stride + column, values, mask=column < HIDDEN)
        if GROUPS > 0:
            _store_slots(
                slots_ptr + row,
                tables,
                table_row,
                position,
                row >= 0,
                SLOTS_STRIDE,
                TABLE_STRIDES,
                BLOCK_SIZES,
                GROUPS,
            )
        tl.store(input_ids_ptr + row, token)
        tl.store(positions_ptr + row, position)
        tl.store(seq_lens_ptr + row, length)
        tl.store(sample_positions_ptr + row, sample_position + 1)
        tl.store(row_steps_ptr + row, step + 1)
        tl.store(step_ptr, step + 1, mask=row == 0)


def begin(
    buffers: DraftBuffers,
    cache: CacheMap | None,
    verified_lens: torch.Tensor,
    rejected: torch.Tensor,
) -> None:
    """Set up the second draft step of a round, padding included.

    The first step left its tokens in `drafts[:, 0]` and its positions in `positions`.
    `verified_lens` [>= n] counts the last round's `rejected` [n] tokens still. `cache` is None
    while the engine has no KV cache yet.
    """
    max_reqs = len(buffers.seq_lens)
    _check_rows(len(rejected), max_reqs)
    max_slots = 0 if cache is None else cache.slots.shape[1]
    _begin_kernel[(max(max_reqs, max_slots - 1) // _ROWS + 1,)](
        verified_lens,
        rejected,
        buffers.query_start_loc,
        len(rejected),
        *_shared_arguments(buffers, cache),
        max_reqs,
        max_slots,
        _ROWS,
        num_warps=8,
    )


def advance(
    buffers: DraftBuffers,
    cache: CacheMap | None,
    tokens: torch.Tensor,
    hidden: torch.Tensor,
    draft_length: int,
) -> None:
    """Record a step's `tokens` [n] and, unless it was the last, set up the next step from them
    and from `hidden` [>= n, H]. Under a graph, n includes the padding rows."""
    width = buffers.hidden.shape[1]
    _check_rows(len(tokens), len(buffers.seq_lens))
    if hidden.shape[1] != width or hidden.stride(1) != 1:
        raise ValueError(f"hidden must have contiguous rows of {width}, got {tuple(hidden.shape)}")
    if not 1 < draft_length <= buffers.drafts.shape[1]:
        raise ValueError(f"draft_length must be 2 to {buffers.drafts.shape[1]}, got {draft_length}")
    block = min(1 << (width - 1).bit_length(), _MAX_HIDDEN_BLOCK)
    _advance_kernel[(len(tokens),)](
        tokens,
        hidden,
        hidden.stride(0),
        buffers.hidden,
        buffers.hidden.stride(0),
        draft_length,
        *_shared_arguments(buffers, cache),
        width,
        block,
        num_warps=max(1, min(block // 512, 8)),
    )


def _check_rows(rows: int, max_reqs: int) -> None:
    if not 0 < rows <= max_reqs:
        raise ValueError(f"expected 1 to {max_reqs} rows, got {rows}")


def _shared_arguments(buffers: DraftBuffers, cache: CacheMap | None) -> tuple[Any, ...]:
    state = (
        buffers.input_ids,
        buffers.positions,
        buffers.seq_lens,
        buffers.sample_positions,
        buffers.drafts,
        buffers.step,
        buffers.row_steps,
    )
    sizes = (buffers.max_model_len, buffers.drafts.stride(0))
    if cache is None or not cache.tables:
        return (*state, None, None, None, *sizes, 0, None, None, 0)
    strides = tuple(table.stride(0) for table in cache.tables)
    layout = (cache.slots.stride(0), strides, cache.block_sizes, len(cache.tables))
    return (*state, cache.table_rows, cache.slots, cache.tables, *sizes, *layout)
