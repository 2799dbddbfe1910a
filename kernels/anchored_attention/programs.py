"""The Triton programs of anchored attention.

    out = softmax(scale * q . k, over k <= q and (k < anchor or q - k < window)) . v

Both programs count keys with the gap closed up: index i is position i below the anchor and
position i + gap from there on. So they walk one dense range wherever blocks and tiles begin, and
never form the address of a key in the gap. Scores, softmax and sums are float32, in base 2.
"""

import triton
import triton.language as tl


@triton.jit
def _attend(
    q: tl.tensor, acc: tl.tensor, top: tl.tensor, total: tl.tensor, q_pos: tl.tensor,
    start: tl.tensor, end: tl.tensor, count: tl.tensor, anchor: tl.tensor, gap: tl.tensor,
    window: tl.tensor, scale: tl.tensor, K_ptr: tl.tensor, V_ptr: tl.tensor, table_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr, HEAD: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, RAGGED: tl.constexpr, PER_ROW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold keys [start, end) of `count` into a running softmax.

    RAGGED: the last tile may pass `count`. PER_ROW: the rows do not all see the same keys.
    """
    dims = tl.arange(0, BLOCK_D)
    for tile in range(start, end, BLOCK_N):
        index = tile + tl.arange(0, BLOCK_N)
        # Lanes past the end read the last key again: it is live, so its value is no NaN.
        held = tl.minimum(index, count - 1) if RAGGED else index
        pos = tl.where(held < anchor, held, held + gap).to(tl.uint32)
        block = tl.load(table_ptr + pos // PAGE).to(tl.int64)
        slot = block * BLOCK_STRIDE + (pos % PAGE).to(tl.int32) * SLOT_STRIDE
        at = slot[:, None] + dims[None, :]
        if HEAD == BLOCK_D:
            k = tl.load(K_ptr + at)
            v = tl.load(V_ptr + at)
        else:
            k = tl.load(K_ptr + at, mask=dims[None, :] < HEAD, other=0.0)
            v = tl.load(V_ptr + at, mask=dims[None, :] < HEAD, other=0.0)
        scores = tl.dot(q, tl.trans(k))
        if PER_ROW:
            distance = q_pos[:, None] - tl.where(index < anchor, index, index + gap)[None, :]
            seen = (distance >= 0) & ((index < anchor)[None, :] | (distance < window))
            scores = tl.where(seen, scores, float("-inf"))
        elif RAGGED:
            scores = tl.where(index[None, :] < count, scores, float("-inf"))
        # Scaled here, each score takes one fused multiply and add.
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
        top = new_top
    return acc, top, total


@triton.jit
def _empty(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax over no keys. Its maximum is finite, since inf - inf would be NaN."""
    top = tl.full([ROWS], -1e30, tl.float32)
    return tl.zeros([ROWS, BLOCK_D], tl.float32), top, tl.zeros([ROWS], tl.float32)


@triton.jit
def _merge(
    part_ptr: tl.tensor, lse_ptr: tl.tensor, parts: tl.tensor,
    GROUP: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean of the splits' results, each weighted by its share of the softmax."""
    heads = tl.minimum(tl.arange(0, BLOCK_G), GROUP - 1)
    dims = tl.arange(0, BLOCK_D)
    acc, top, total = _empty(BLOCK_G, BLOCK_D)
    for first in range(0, parts, BLOCK_S):
        split = first + tl.arange(0, BLOCK_S)
        row = tl.minimum(split, parts - 1)[:, None] * GROUP + heads[None, :]
        # Other multiprocessors wrote these: bypass this one's L1 cache.
        lse = tl.load(lse_ptr + row, cache_modifier=".cg")
        part = tl.load(part_ptr + row[:, :, None] * BLOCK_D + dims, cache_modifier=".cg")
        lse = tl.where(split[:, None] < parts, lse, float("-inf"))
        new_top = tl.maximum(top, tl.max(lse, 0))
        weights = tl.exp2(lse - new_top[None, :])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 0)
        acc = acc * decay[:, None] + tl.sum(part * weights[:, :, None], 0)
        top = new_top
    return acc / total[:, None]


@triton.jit(do_not_specialize=["window", "table_stride"])
def decode(
    Q_ptr: tl.tensor, K_ptr: tl.tensor, V_ptr: tl.tensor, Out_ptr: tl.tensor, starts_ptr: tl.tensor,
    lens_ptr: tl.tensor, anchors_ptr: tl.tensor, table_ptr: tl.tensor, part_ptr: tl.tensor,
    lse_ptr: tl.tensor, arrived_ptr: tl.tensor, window: tl.tensor, scale: tl.tensor,
    Q_token_stride: tl.tensor, Out_token_stride: tl.tensor, table_stride: tl.tensor,
    KV_head_stride: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr,
    HEAD: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    """Sequences with one query. A program takes one KV head and one split of the visible keys."""
    kv_head, split, seq = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(1)
    token = tl.load(starts_ptr + seq)
    queries = tl.load(starts_ptr + seq + 1) - token
    length = tl.load(lens_ptr + seq)
    anchor = tl.load(anchors_ptr + seq)
    gap = tl.maximum(length - anchor - window, 0)
    count = length - gap
    share = tl.maximum(tl.cdiv(count, splits * BLOCK_N), 1) * BLOCK_N
    start = split * share
    if (queries != 1) | (start >= count):
        return

    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    Q_ptr += token.to(tl.int64) * Q_token_stride + kv_head * GROUP * HEAD
    Out_ptr += token.to(tl.int64) * Out_token_stride + kv_head * GROUP * HEAD
    at = rows[:, None] * HEAD + dims[None, :]
    real = (rows[:, None] < GROUP) & (dims[None, :] < HEAD)
    q = tl.load(Q_ptr + at, mask=real, other=0.0)
    head = kv_head.to(tl.int64) * KV_head_stride
    acc, top, total = _empty(BLOCK_M, BLOCK_D)
    acc, top, total = _attend(
        q, acc, top, total, rows, start, tl.minimum(start + share, count), count, anchor, gap,
        window, scale, K_ptr + head, V_ptr + head, table_ptr + seq.to(tl.int64) * table_stride,
        BLOCK_STRIDE, SLOT_STRIDE, PAGE, HEAD, BLOCK_D, BLOCK_N, True, False,
    )  # fmt: skip
    acc /= total[:, None]
    parts = tl.cdiv(count, share)
    if parts == 1:
        tl.store(Out_ptr + at, acc.to(Out_ptr.dtype.element_ty), mask=real)
        return

    # The split that finishes last merges them all, which saves a second launch.
    unit = seq * tl.num_programs(0) + kv_head
    part_ptr += unit * splits * GROUP * BLOCK_D
    lse_ptr += unit * splits * GROUP
    mine = split * GROUP + rows
    tl.store(part_ptr + mine[:, None] * BLOCK_D + dims[None, :], acc, mask=rows[:, None] < GROUP)
    tl.store(lse_ptr + mine, top + tl.log2(total), mask=rows < GROUP)
    tl.debug_barrier()  # every thread's stores precede the one thread's release
    if tl.atomic_add(arrived_ptr + unit, 1, sem="acq_rel") == parts - 1:
        tl.store(arrived_ptr + unit, 0)
        merged = _merge(part_ptr, lse_ptr, parts, GROUP, BLOCK_G, BLOCK_D, BLOCK_S)
        heads = tl.arange(0, BLOCK_G)[:, None]
        tl.store(
            Out_ptr + heads * HEAD + dims[None, :],
            merged.to(Out_ptr.dtype.element_ty),
            mask=(heads < GROUP) & (dims[None, :] < HEAD),
        )


@triton.jit(do_not_specialize=["seqs", "window", "table_stride"])
def prefill(
    Q_ptr: tl.tensor, K_ptr: tl.tensor, V_ptr: tl.tensor, Out_ptr: tl.tensor, starts_ptr: tl.tensor,
    lens_ptr: tl.tensor, anchors_ptr: tl.tensor, table_ptr: tl.tensor, seqs: tl.tensor,
    window: tl.tensor, scale: tl.tensor, Q_token_stride: tl.tensor, Out_token_stride: tl.tensor,
    table_stride: tl.tensor, KV_head_stride: tl.tensor,
    BLOCK_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr,
    HEAD: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Sequences with several queries. A program takes BLOCK_M (token, head) rows of one KV head."""
    # Late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    # Sequence s owns the tiles from starts[s] * GROUP // BLOCK_M + s on.
    seq, above = tl.full([], 0, tl.int32), seqs
    while above - seq > 1:
        middle = (seq + above) // 2
        if tl.load(starts_ptr + middle) * GROUP // BLOCK_M + middle <= tile:
            seq = middle
        else:
            above = middle
    token = tl.load(starts_ptr + seq)
    queries = tl.load(starts_ptr + seq + 1) - token
    first_row = (tile - (token * GROUP // BLOCK_M + seq)) * BLOCK_M
    if (queries == 1) | (first_row >= queries * GROUP):
        return

    done = tl.load(lens_ptr + seq) - queries
    anchor = tl.load(anchors_ptr + seq)
    last_row = tl.minimum(first_row + BLOCK_M, queries * GROUP) - 1
    first_pos = done + first_row // GROUP
    gap = tl.maximum(first_pos + 1 - anchor - window, 0)
    count = done + last_row // GROUP + 1 - gap
    # Whole tiles of the prompt behind the first query need no mask.
    plain = tl.minimum(anchor, first_pos + 1) // BLOCK_N * BLOCK_N

    wanted, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    rows = tl.minimum(wanted, last_row)
    tokens = (token + rows // GROUP).to(tl.int64)[:, None]
    at = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD + dims[None, :]
    q = tl.load(Q_ptr + tokens * Q_token_stride + at, mask=dims[None, :] < HEAD, other=0.0)
    q_pos = done + rows // GROUP
    K_ptr += kv_head.to(tl.int64) * KV_head_stride
    V_ptr += kv_head.to(tl.int64) * KV_head_stride
    table_ptr += seq.to(tl.int64) * table_stride
    acc, top, total = _empty(BLOCK_M, BLOCK_D)
    acc, top, total = _attend(
        q, acc, top, total, q_pos, 0, plain, count, anchor, 0, window, scale, K_ptr, V_ptr,
        table_ptr, BLOCK_STRIDE, SLOT_STRIDE, PAGE, HEAD, BLOCK_D, BLOCK_N, False, False,
    )  # fmt: skip
    acc, top, total = _attend(
        q, acc, top, total, q_pos, plain, count, count, anchor, gap, window, scale, K_ptr, V_ptr,
        table_ptr, BLOCK_STRIDE, SLOT_STRIDE, PAGE, HEAD, BLOCK_D, BLOCK_N, True, True,
    )  # fmt: skip
    tl.store(
        Out_ptr + tokens * Out_token_stride + at,
        (acc / total[:, None]).to(Out_ptr.dtype.element_ty),
        mask=(wanted[:, None] <= last_row) & (dims[None, :] < HEAD),
    )
