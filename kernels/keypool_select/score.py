"""Scores of pools, read straight from their pages.

score[t, j] = scale[j] * sum over heads h of weights[t, h] * relu(queries[t, h] . key[j])
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from galley.kernels.keypool_compress import contract
from galley.kernels.keypool_compress.contract import DIM, INTEGERS, expect

HEAD_COUNTS = (16, 32, 64)
# Pools a step, warps, pipeline stages, and programs a multiprocessor.
TILING = (128, 4, 3, 4)
# Rows times heads of one matrix product.
WIDEST = 128
# So many bundles of rows are shared out evenly, however unequal their contexts.
TEAM = 128


def expect_inputs(
    queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, table: torch.Tensor
) -> None:
    device = queries.device
    expect("queries", queries, (None, None, DIM), (torch.float8_e4m3fn,), device)
    rows, heads, _ = queries.shape
    if heads not in HEAD_COUNTS:
        raise ValueError(f"the number of heads must be one of {HEAD_COUNTS}, not {heads}")
    expect("weights", weights, (rows, heads), (torch.float32,), device)
    expect("table", table, (None, None), INTEGERS, device)
    contract.expect_cache(cache, device)


def score(
    queries: torch.Tensor,  # [T, H, 128] float8_e4m3fn
    weights: torch.Tensor,  # [T, H] float32
    cache: torch.Tensor,  # [pages, E, 132] uint8
    table: torch.Tensor,  # [B, pages a request]
    counts: torch.Tensor,  # [T]; the pools that each row sees
    width: int,
    *,
    requests: torch.Tensor | None = None,  # [T]; each row's row of `table`
    together: int = 1,
    above: int = 0,
) -> torch.Tensor:
    """[T, width] float32, defined in the first `counts` columns of rows with more than `above`.

    Up to `together` adjacent rows of a request share one pass over its keys. Without `requests`,
    every request has exactly so many rows. A page that does not exist scores -inf.
    """
    expect_inputs(queries, weights, cache, table)
    device, (rows, heads, _) = queries.device, queries.shape
    expect("counts", counts, (rows,), INTEGERS, device)
    if requests is not None:
        expect("requests", requests, (rows,), INTEGERS, device)
    if together < 1 or min(width, above) < 0:
        raise ValueError("together must be positive, and width and above not negative")
    scores = torch.empty((rows, (width + 3) // 4 * 4), dtype=torch.float32, device=device)
    if not scores.numel() or not table.numel():
        return scores[:, :width]
    pools, warps, stages, programs = TILING
    group = min(1 << (together - 1).bit_length(), WIDEST // heads)
    bundles = -(-rows // together) * -(-together // group)
    teams = -(-bundles // TEAM)
    steps = min(bundles, TEAM) * -(-width // pools)
    workers = max(1, min(programs * contract.processors(device) // teams, steps))
    chained = contract.chains_launches(device)
    keypool_score[(workers, teams)](
        queries, weights, cache, table, counts, requests, scores,
        queries.stride(0), queries.stride(1), weights.stride(0), cache.stride(0), table.stride(0),
        scores.stride(0), rows, together, table.shape[0], cache.shape[0],
        min(width, table.shape[1] * cache.shape[1]), above,
        heads, cache.shape[1], group, TEAM, pools, stages, chained,
        num_warps=warps, launch_pdl=chained,
    )  # fmt: skip
    return scores[:, :width]


@triton.jit(
    do_not_specialize=[
        "table_stride", "score_stride", "rows", "together", "table_rows", "pages", "width", "above",
    ],
    do_not_specialize_on_alignment=["table_ptr", "counts_ptr", "requests_ptr"],
)  # fmt: skip
def keypool_score(
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    requests_ptr: tl.tensor | None,
    scores_ptr: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    weight_stride: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    score_stride: tl.tensor,
    rows: tl.tensor,
    together: tl.tensor,
    table_rows: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    above: tl.tensor,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    TEAM: tl.constexpr,
    POOLS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    # Lay the team's steps end to end, and take this program's stretch of them.
    batch = (counts_ptr, rows, together, width, above)
    bundles = tl.program_id(1) + tl.arange(0, TEAM) * tl.num_programs(1)
    firsts, stops = _rows(batch, bundles, GROUP)
    seen = _counts(batch, firsts[:, None] + tl.arange(0, GROUP)[None, :], stops[:, None])
    ends = tl.cumsum(tl.cdiv(tl.max(seen, 1), POOLS), 0)
    total = tl.max(ends)
    share = tl.cdiv(total, tl.num_programs(0))
    step = tl.program_id(0) * share
    last_step = tl.minimum(step + share, total)

    while step < last_step:
        begin = tl.max(tl.where(ends <= step, ends, 0))
        bundle = tl.program_id(1) + tl.sum((ends <= step).to(tl.int32)) * tl.num_programs(1)
        first, stop = _rows(batch, bundle, GROUP)
        row = tl.minimum(first + tl.arange(0, GROUP), stop - 1).to(tl.int64)
        counts = _counts(batch, first + tl.arange(0, GROUP), stop)
        lane = tl.arange(0, GROUP * HEADS)
        lane_row = tl.minimum(first + lane // HEADS, stop - 1).to(tl.int64)
        heads = queries_ptr + lane_row * query_stride + lane % HEADS * head_stride
        queries = tl.load(heads[None, :] + tl.arange(0, 128)[:, None])
        weights = tl.load(weights_ptr + lane_row * weight_stride + lane % HEADS)

        outputs = scores_ptr + row * score_stride
        stretch = ((step - begin) * POOLS, (last_step - begin) * POOLS)
        paging = (cache_ptr, page_stride, pages, table_ptr, table_stride, table_rows)
        if requests_ptr is None:
            _scan(
                queries, weights, outputs, counts, first // together, stretch, paging,
                HEADS, PAGE, POOLS, STAGES,
            )  # fmt: skip
        else:
            requests = tl.load(requests_ptr + row)
            request = tl.max(requests)
            while request >= 0:
                _scan(
                    queries, weights, outputs, tl.where(requests == request, counts, 0), request,
                    stretch, paging, HEADS, PAGE, POOLS, STAGES,
                )  # fmt: skip
                request = tl.max(tl.where(requests < request, requests, -1))
        step = begin + tl.cdiv(tl.max(counts), POOLS)


@triton.jit
def _rows(batch: tl.tuple, bundle: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A bundle's first row, and where its run of `together` rows ends."""
    _, rows, together, _, _ = batch
    parts = tl.cdiv(together, GROUP)
    run = bundle // parts * together
    return run + bundle % parts * GROUP, tl.minimum(run + together, rows)


@triton.jit
def _counts(batch: tl.tuple, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """How many pools each row needs scored."""
    counts_ptr, rows, _, width, above = batch
    counts = tl.load(counts_ptr + tl.minimum(row, rows - 1), mask=row < stop, other=0)
    counts = tl.minimum(counts, width)
    return tl.where(counts > above, counts, 0).to(tl.int32)


@triton.jit
def _scan(
    queries: tl.tensor,  # [128, GROUP * HEADS]
    weights: tl.tensor,
    outputs: tl.tensor,  # [GROUP] pointers
    counts: tl.tensor,
    request: tl.tensor,
    stretch: tl.tuple,
    paging: tl.tuple,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    POOLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Score a stretch of one request's pools."""
    cache_ptr, page_stride, pages, table_ptr, table_stride, table_rows = paging
    table_ptr += tl.minimum(request, table_rows - 1).to(tl.int64) * table_stride
    n = tl.where(request < table_rows, tl.minimum(tl.max(counts), stretch[1]), 0)
    last = (n - 1) // PAGE
    entry = tl.arange(0, POOLS) % PAGE
    for block in tl.range(stretch[0], n, POOLS, num_stages=STAGES):
        pool = block + tl.arange(0, POOLS)
        offset = tl.zeros((POOLS,), tl.int64)
        known = tl.zeros((POOLS,), tl.int1)
        # Pages are looked up as scalars, which keeps the address arithmetic off the vector lanes.
        for i in tl.static_range(POOLS // PAGE):
            column = block // PAGE + i
            page = tl.load(table_ptr + tl.minimum(column, last), mask=column <= last, other=-1)
            exists = (page >= 0) & (page < pages)
            mine = tl.arange(0, POOLS) >= i * PAGE
            known = tl.where(mine, exists, known)
            offset = tl.where(mine, tl.where(exists, page, 0).to(tl.int64) * page_stride, offset)
        base = cache_ptr + offset
        cells = (base + entry * 128)[:, None] + tl.arange(0, 128)[None, :]
        keys = tl.load(cells.to(tl.pointer_type(tl.float8e4nv)), mask=known[:, None], other=0.0)
        scales = (base + PAGE * 128).to(tl.pointer_type(tl.float32)) + entry
        scale = tl.load(scales, mask=known, other=0.0)
        by_head = tl.maximum(tl.dot(keys, queries), 0.0) * weights[None, :]
        total = tl.sum(tl.reshape(by_head, (POOLS, counts.shape[0], HEADS)), 2)
        total = tl.where(known[:, None], total * scale[:, None], float("-inf"))
        tl.store(outputs[None, :] + pool[:, None], total, mask=pool[:, None] < counts[None, :])
