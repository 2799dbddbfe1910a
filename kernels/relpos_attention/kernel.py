"""SAM's attention, windowed or global, straight from the output of the QKV projection.

    score(q, k) = q·k / sqrt(D) + q·by_row[q.y - k.y + W - 1] + q·by_column[q.x - k.x + W - 1]

Keys are visited in patches of 8x8. Over a patch, a query's bias takes 8 values for the rows and 8
for the columns, so it is the product of those 16 with a fixed 0/1 matrix: one more step on the
tensor cores, and no load or addition for each score. Windows are found by index, never copied.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

HEAD_SIZE = 64
_PATCH = 8


class Tiling(NamedTuple):
    queries: int
    warps: int
    stages: int


_WINDOWED = Tiling(64, 4, 2)
_GLOBAL = Tiling(128, 4, 3)


@triton.jit
def _locate(SIDE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's queries: (first token of the view, window's corner, places in the window)."""
    BLOCKS: tl.constexpr = (WINDOW * WINDOW + BLOCK - 1) // BLOCK
    ACROSS: tl.constexpr = (SIDE + WINDOW - 1) // WINDOW
    window = tl.program_id(0) // BLOCKS
    place = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    first = tl.program_id(2).to(tl.int64) * (SIDE * SIDE)
    top, left = window // ACROSS * WINDOW, window % ACROSS * WINDOW
    return first, top, left, place // WINDOW, place % WINDOW


@triton.jit
def _store_terms(q, table_ptr, out_ptr, at, real, WINDOW: tl.constexpr, SPAN: tl.constexpr):  # type: ignore[no-untyped-def]
    """out[k] = q·table[at - k + WINDOW - 1]: multiply by the whole table, then store skewed."""
    dims = tl.arange(0, 64)
    for start in tl.static_range(0, 2 * WINDOW - 1, 32):
        step = start + tl.arange(0, 32)
        entry = 2 * WINDOW - 2 - step
        table = tl.load(table_ptr + entry[None, :] * 64 + dims[:, None], entry[None, :] >= 0, 0.0)
        terms = tl.dot(q, table, input_precision="ieee")
        key = at[:, None] + step[None, :] - (WINDOW - 1)
        tl.store(out_ptr[:, None] + key, terms, real[:, None] & (key >= 0) & (key < WINDOW))
    if SPAN > WINDOW:
        # Keys of the last patch that lie beyond the window. Finite, since 0 * inf is NaN.
        beyond = WINDOW + tl.arange(0, 8)[None, :]
        tl.store(out_ptr[:, None] + beyond, -30000.0, real[:, None] & (beyond < SPAN))


@triton.jit
def _bias_kernel(  # type: ignore[no-untyped-def]
    qkv_ptr,
    by_row_ptr,
    by_column_ptr,
    bias_ptr,
    HEADS: tl.constexpr,
    SIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head = tl.program_id(1)
    first, top, left, y, x = _locate(SIDE, WINDOW, BLOCK)
    real = (y < WINDOW) & (top + y < SIDE) & (left + x < SIDE)
    token = (top + y) * SIDE + left + x
    q_ptr = qkv_ptr + (first * 3 * HEADS + head) * 64
    q = tl.load(q_ptr + token[:, None] * (3 * HEADS * 64) + tl.arange(0, 64), real[:, None], 0.0)
    out_ptr = bias_ptr + (first * HEADS + head * SIDE * SIDE) * (2 * SPAN) + token * (2 * SPAN)
    _store_terms(q, by_row_ptr, out_ptr, y, real, WINDOW, SPAN)
    _store_terms(q, by_column_ptr, out_ptr + SPAN, x, real, WINDOW, SPAN)


@triton.jit
def _attention_kernel(  # type: ignore[no-untyped-def]
    qkv_ptr,
    padding_ptr,
    bias_ptr,
    out_ptr,
    HEADS: tl.constexpr,
    SIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * 64
    PATCHES: tl.constexpr = SPAN // 8
    LOG2E: tl.constexpr = 1.4426950408889634
    head = tl.program_id(1)
    first, top, left, y, x = _locate(SIDE, WINDOW, BLOCK)
    if top + tl.min(y) >= SIDE:
        return
    real = (y < WINDOW) & (top + y < SIDE) & (left + x < SIDE)
    # Queries that do not exist compute token 0 again and store nothing.
    token = tl.where(real, (top + y) * SIDE + left + x, 0)
    dims = tl.arange(0, 64)
    view_ptr = qkv_ptr + first * (3 * WIDTH) + head * 64
    q = tl.load(view_ptr + token[:, None] * (3 * WIDTH) + dims)
    q = (q * 0.125).to(q.dtype)  # 1 / sqrt(64), which rounds nothing

    term, key = tl.arange(0, 16), tl.arange(0, 64)
    spread = (term[:, None] == key // 8) | (term[:, None] == 8 + key % 8)
    spread = tl.where(spread, 1.0, 0.0).to(q.dtype)
    terms_ptr = bias_ptr + (first * HEADS + head * SIDE * SIDE) * (2 * SPAN)

    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, 64], tl.float32)
    for patch in range(PATCHES * PATCHES):
        patch_y, patch_x = patch // PATCHES * 8, patch % PATCHES * 8
        key_y, key_x = top + patch_y + key // 8, left + patch_x + key % 8
        key_ptr = view_ptr + (key_y * SIDE + key_x) * (3 * WIDTH)
        if SIDE % WINDOW != 0 or SPAN != WINDOW:
            key_ptr = tl.where((key_y < SIDE) & (key_x < SIDE), key_ptr, padding_ptr + head * 64)
        k = tl.load(key_ptr[:, None] + WIDTH + dims)
        v = tl.load(key_ptr[:, None] + 2 * WIDTH + dims)
        column = patch_y + term // 8 * (SPAN + patch_x - patch_y) + term % 8
        column = tl.max_contiguous(tl.multiple_of(column, 8), 8)
        terms = tl.load(terms_ptr + token[:, None] * (2 * SPAN) + column)

        scores = tl.dot(terms, spread, input_precision="ieee")
        scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
        new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2E)
        weights = tl.exp2(scores * LOG2E - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        peak = new_peak
    out_ptr += first * WIDTH + head * 64
    tl.store(out_ptr + token[:, None] * WIDTH + dims, out / total[:, None], real[:, None])


def relpos_attention(
    qkv: torch.Tensor,
    padding: torch.Tensor,
    by_row: torch.Tensor,
    by_column: torch.Tensor,
    tiling: Tiling | None = None,
) -> torch.Tensor:
    """Attend within square windows of side W, counted from the top left; W = S is global.

    qkv                [N, S, S, 3, H, 64]   N views of S x S tokens
    padding            [3, H, 64]            the token that fills windows beyond the grid's edge
    by_row, by_column  [2W - 1, 64]
    returns            [N, S, S, H, 64]

    Scores and softmax are float32. The two bias terms are rounded to the input's type.
    """
    _check(qkv, padding, by_row, by_column)
    views, side, _, _, heads, _ = qkv.shape
    window = (len(by_row) + 1) // 2
    span = triton.cdiv(window, _PATCH) * _PATCH
    tiling = tiling or (_GLOBAL if window == side else _WINDOWED)
    bias = qkv.new_empty(views, heads, side * side, 2 * span)
    out = qkv.new_empty(views, side, side, heads, HEAD_SIZE)

    def grid(block: int) -> tuple[int, int, int]:
        return triton.cdiv(side, window) ** 2 * triton.cdiv(window**2, block), heads, views

    shape = (heads, side, window, span)
    _bias_kernel[grid(64)](qkv, by_row, by_column, bias, *shape, 64)
    _attention_kernel[grid(tiling.queries)](
        qkv,
        padding,
        bias,
        out,
        *shape,
        tiling.queries,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _check(
    qkv: torch.Tensor, padding: torch.Tensor, by_row: torch.Tensor, by_column: torch.Tensor
) -> None:
    shape = tuple(qkv.shape)
    if len(shape) != 6 or shape[1] != shape[2] or (shape[3], shape[5]) != (3, HEAD_SIZE):
        raise ValueError(f"qkv must be [N, S, S, 3, H, {HEAD_SIZE}], not {list(shape)}")
    if padding.shape != shape[3:]:
        raise ValueError(f"padding must be {list(shape[3:])}, not {list(padding.shape)}")
    if by_row.shape != by_column.shape or by_row.shape[1:] != (HEAD_SIZE,) or len(by_row) % 2 == 0:
        raise ValueError(
            f"both tables must be [2W - 1, {HEAD_SIZE}], "
            f"not {list(by_row.shape)} and {list(by_column.shape)}"
        )
    for tensor in (qkv, padding, by_row, by_column):
        if not tensor.is_contiguous() or (tensor.dtype, tensor.device) != (qkv.dtype, qkv.device):
            raise ValueError("all inputs must be contiguous, of one type and on one device")
