"""The specification of `relpos_attention`, in plain float32 torch."""

import torch


def relpos_attention(
    qkv: torch.Tensor, padding: torch.Tensor, by_row: torch.Tensor, by_column: torch.Tensor
) -> torch.Tensor:
    """See `kernel.relpos_attention`."""
    views, side, _, _, heads, dim = qkv.shape
    window = (len(by_row) + 1) // 2
    padded = -(-side // window) * window
    grid = padding.float().expand(views, padded, padded, 3, heads, dim).clone()
    grid[:, :side, :side] = qkv.float()

    place = torch.arange(window, device=qkv.device)
    distance = place[:, None] - place[None, :] + window - 1
    rows, columns = by_row.float()[distance], by_column.float()[distance]
    out = grid.new_empty(views, padded, padded, heads, dim)
    for top in range(0, padded, window):
        for left in range(0, padded, window):
            area = (slice(None), slice(top, top + window), slice(left, left + window))
            q, k, v = grid[area].unbind(3)
            scores = torch.einsum("nyxhd,nijhd->nhyxij", q, k) * dim**-0.5
            scores += torch.einsum("nyxhd,yid->nhyxi", q, rows)[..., :, None]
            scores += torch.einsum("nyxhd,xjd->nhyxj", q, columns)[..., None, :]
            weights = scores.flatten(-2).softmax(-1)
            out[area] = torch.einsum("nhyxk,nkhd->nyxhd", weights, v.flatten(1, 2))
    return out[:, :side, :side].to(qkv.dtype)
