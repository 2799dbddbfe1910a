"""Top-p from a row's likeliest tokens.

vLLM sorts the whole vocabulary for each token, which can take a CPU longer than a small model does.
"""

from typing import Any

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from galley.server.engine.base.patching import wrap

# The candidates of the first try and of the second. A flatter row is left to vLLM.
WIDTHS = (256, 4096)


def install() -> None:
    wrap(topk_topp_sampler, "apply_top_k_top_p_pytorch", truncate)


def truncate(
    stock: Any, logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, **rest: Any
) -> Any:
    """In place. A row that asks for neither has the vocabulary's size as `k`, and 1 as `p`."""
    if p is None:
        return stock(logits, k, p, **rest)
    size = logits.shape[1]
    k = torch.full(p.shape, size) if k is None else k.long()
    rows = ((p < 1) | (k < size)).nonzero()[:, 0]
    for width in WIDTHS:
        if len(rows) and width < size:
            own = logits if len(rows) == len(logits) else logits[rows]
            values, ids, done = _nucleus(own, k[rows, None], p[rows, None], width)
            logits.index_fill_(0, rows[done], -torch.inf)
            logits[rows[done, None], ids[done]] = values[done]
            rows = rows[~done]
    if len(rows):
        logits[rows] = stock(logits[rows], k[rows], p[rows], **rest)
    return logits


def _nucleus(
    logits: torch.Tensor, k: torch.Tensor, p: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The candidates' new logits, their ids, and the rows in which no other token could stay."""
    values, ids = logits.topk(width)
    has_k = k < logits.shape[1]
    values.masked_fill_(has_k & (values < values.gather(1, k.clamp(max=width) - 1)), -torch.inf)
    # Top-p is a share of what top-k has left, so all of that must be among the candidates.
    is_known = ~has_k[:, 0] | (values[:, -1] == -torch.inf)
    shares = torch.where(has_k, values.softmax(1), logits.softmax(1).gather(1, ids))
    values[:, 1:].masked_fill_((shares.cumsum(1)[:, :-1] >= p) & (p < 1), -torch.inf)
    return values, ids, is_known & (values[:, -1] == -torch.inf)
