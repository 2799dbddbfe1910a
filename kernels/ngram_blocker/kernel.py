"""The n-gram blocker in Triton: one program per row, one launch per step, no host sync.

vLLM keeps token histories in host memory, so every read of one crosses the bus. A program
therefore reads its window once, in whole lines, and makes its comparisons on that copy.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from galley.kernels.ngram_blocker import MAX_NGRAM, MAX_WHITELIST, RULE_WIDTH, History

_SPAN = tl.constexpr(MAX_NGRAM)  # candidates per pass, and the tokens read before them
_OFFSETS = tl.constexpr(32)  # positions of the prefix compared at once
_SCAN = tl.constexpr(1024)  # logits read at once to find one that is not banned
_WHITELIST = tl.constexpr(MAX_WHITELIST)
_RULE_WIDTH = tl.constexpr(RULE_WIDTH)
_LOGITS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*[torch.int32] * 4, torch.int64, torch.int32, torch.int32)
_POINTERS = [f"{name}_ptr" for name in ("logits", *History._fields)]
_SIZES = ["logits_stride", "vocab_size", "capacity"]


@triton.jit
def _read(  # type: ignore[no-untyped-def]
    tokens_ptr, drafts_ptr, positions, first, end, length, capacity
):
    """The tokens at `positions`: committed ones before `end`, drafts after. -1 outside."""
    committed = (positions >= first) & (positions < tl.minimum(end, capacity))
    drafted = (positions >= end) & (positions < length)
    tokens = tl.load(tokens_ptr + positions, mask=committed, other=-1)
    return tl.where(drafted, tl.load(drafts_ptr + positions - end, mask=drafted, other=-1), tokens)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_POINTERS)
def _block_ngrams(  # type: ignore[no-untyped-def]
    logits_ptr,
    rules_ptr,
    tokens_ptr,
    starts_ptr,
    ends_ptr,
    slots_ptr,
    depths_ptr,
    inputs_ptr,
    logits_stride,
    vocab_size,
    capacity,
):
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    rules_ptr += slot * _RULE_WIDTH
    size = tl.load(rules_ptr)
    if size == 0:
        return
    logits_ptr += row * logits_stride
    tokens_ptr += slot * capacity
    depth = tl.load(depths_ptr + row)
    drafts_ptr = inputs_ptr + row - depth + 1
    end = tl.load(ends_ptr + slot)
    length = end + depth
    first = tl.maximum(length - tl.load(rules_ptr + 1), 0)
    whitelist = tl.load(rules_ptr + 2 + tl.arange(0, _WHITELIST))

    # The prompt's length is in host memory too. It only disqualifies candidates, so the two
    # reads need not wait for each other.
    start = tl.load(starts_ptr + slot)
    lanes, span = tl.arange(0, _SPAN), tl.arange(0, 2 * _SPAN)
    tail = _read(tokens_ptr, drafts_ptr, length - 2 * _SPAN + span, first, end, length, capacity)
    lowest = tl.maximum(first, start) + size - 1

    best = -float("inf")
    best_token = vocab_size
    nearby = tail
    for stop in range(length, lowest, -_SPAN):
        if stop != length:
            positions = stop - 2 * _SPAN + span
            nearby = _read(tokens_ptr, drafts_ptr, positions, first, end, length, capacity)
        candidates = tl.gather(nearby, lanes + _SPAN, 0)
        listed = tl.max((candidates[:, None] == whitelist[None, :]).to(tl.int32), 1) != 0
        banned = (stop - _SPAN + lanes >= lowest) & ~listed
        banned &= (candidates >= 0) & (candidates < vocab_size)

        for nearest in range(1, size, _OFFSETS):
            # Past the prefix, its last position is compared again.
            back = tl.minimum(nearest + tl.arange(0, _OFFSETS), size - 1)
            prefix = tl.gather(tail, -back + 2 * _SPAN, 0)
            index = tl.reshape(lanes[:, None] - back[None, :] + _SPAN, [_SPAN * _OFFSETS])
            earlier = tl.reshape(tl.gather(nearby, index, 0), [_SPAN, _OFFSETS])
            banned &= tl.max((earlier != prefix[None, :]).to(tl.int32), 1) == 0

        if tl.max(banned.to(tl.int32), 0) != 0:
            values = tl.load(logits_ptr + candidates, mask=banned, other=-float("inf"))
            values = values.to(tl.float32)
            top = tl.max(values, 0)
            token = tl.min(tl.where(banned & (values == top), candidates, vocab_size), 0)
            better = (top > best) | ((top == best) & (token < best_token))
            best, best_token = tl.where(better, top, best), tl.where(better, token, best_token)
            # Several lanes may hold one token: all read it before any overwrites it.
            tl.debug_barrier()
            tl.store(logits_ptr + candidates, -float("inf"), mask=banned)
            tl.debug_barrier()

    if best > -float("inf"):
        left = -float("inf")
        scanned = 0
        while (left == -float("inf")) & (scanned < vocab_size):
            ids = scanned + tl.arange(0, _SCAN)
            read = tl.load(logits_ptr + ids, mask=ids < vocab_size, other=-float("inf"))
            left = tl.max(read.to(tl.float32), 0)
            scanned += _SCAN
        if left == -float("inf"):
            tl.store(logits_ptr + best_token, best)


# No argument is specialised on, so one binary serves a device and a dtype. Launching it directly
# skips Triton's dispatch, which takes longer than the kernel runs.
_binaries: dict[tuple[int, torch.dtype], Any] = {}


def block_ngrams(logits: torch.Tensor, history: History) -> None:
    """Ban in place. `logits` is [rows, vocabulary], with contiguous rows."""
    tensors = (logits, *history)
    dtypes = tuple([tensor.dtype for tensor in tensors])
    if dtypes[0] not in _LOGITS or dtypes[1:] != _DTYPES:
        raise TypeError(f"expected one of {_LOGITS} and then {_DTYPES}, got {dtypes}")
    rows, vocab_size = logits.shape
    row_stride, column_stride = logits.stride()
    if column_stride != 1 or history.slots.numel() != rows:
        raise ValueError(
            f"expected {history.slots.numel()} contiguous rows of logits, got the shape "
            f"{tuple(logits.shape)} with the strides {logits.stride()}"
        )
    arguments = (*tensors, row_stride, vocab_size, history.tokens.shape[1])
    key = logits.get_device(), logits.dtype
    if (binary := _binaries.get(key)) is not None:
        binary[rows, 1, 1](*arguments)
    else:
        _binaries[key] = _block_ngrams[(rows,)](*arguments)  # None under the interpreter
