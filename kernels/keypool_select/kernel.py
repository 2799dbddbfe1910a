"""The whole pooled indexer in Triton, for any mix of requests, within a scratch budget."""

import torch

from galley.kernels.keypool_compress.contract import INTEGERS, expect
from galley.kernels.keypool_select.rank import expect_output, expect_selection, rank
from galley.kernels.keypool_select.score import expect_inputs, score

SCRATCH_BYTES = 512 << 20


def select(
    queries: torch.Tensor,  # [T, H, 128] float8_e4m3fn
    weights: torch.Tensor,  # [T, H] float32
    cache: torch.Tensor,  # [pages, E, 132] uint8
    table: torch.Tensor,  # [B, pages a request]
    requests: torch.Tensor,  # [T]; each row's row of `table`, negative for padding
    positions: torch.Tensor,  # [T]
    out: torch.Tensor,  # [>= T, >= topk + pool - 1] int32
    pool: int,
    topk: int,
    *,
    together: int = 1,
    scratch_bytes: int = SCRATCH_BYTES,
) -> None:
    """Fill the first T rows of `out` with the tokens that each query attends to, then -1.

    `together` is the usual number of rows a request. It affects the speed alone.
    """
    expect_inputs(queries, weights, cache, table)
    device, rows = queries.device, queries.shape[0]
    expect("requests", requests, (rows,), INTEGERS, device)
    expect("positions", positions, (rows,), INTEGERS, device)
    width = table.shape[1] * cache.shape[1]
    expect_selection(pool, topk)
    expect_output(out, rows, pool, topk, device)
    chunk = scratch_bytes // (4 * max(width, 1))
    if chunk < 1 or together < 1:
        raise ValueError(f"scratch_bytes must hold a row's {4 * width}, and together be positive")

    known = requests < table.shape[0]
    requests = torch.where(known, requests, -1)
    counts = (positions + 1) // pool
    for start in range(0, rows, chunk):
        part = slice(start, min(start + chunk, rows))
        scores = score(
            queries[part], weights[part], cache, table, counts[part], width,
            requests=requests[part], together=together, above=topk // pool,
        )  # fmt: skip
        rank(scores, positions[part], out[part], pool, topk, owners=requests[part])
        del scores  # or two chunks would be held at once
