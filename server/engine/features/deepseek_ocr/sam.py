"""The SAM tower's forward pass over vLLM's weights, with our attention and no layout copies."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from vllm.model_executor.models.deepencoder import get_rel_pos

from galley.kernels.add_layer_norm.kernel import add_layer_norm
from galley.kernels.relpos_attention.kernel import HEAD_SIZE, relpos_attention


class _Positions(NamedTuple):
    absolute: torch.Tensor  # [1, side, side, width]
    relative: list[tuple[torch.Tensor, torch.Tensor]]  # for each block: by row, by column


class FusedSam:
    """Call it only once the weights are loaded: it keeps position tables resized from them."""

    def __init__(self, sam: Any) -> None:
        self._sam = sam
        self._positions: dict[int, _Positions] = {}

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """[views, 3, S, S] to [views, channels, S / 64, S / 64]."""
        sam = self._sam
        # The native form of a convolution whose windows do not overlap is one matrix product.
        x = sam.patch_embed.proj.forward_native(pixels).permute(0, 2, 3, 1)
        positions = self._positions_for(x.shape[1])
        x, delta = x.contiguous(), positions.absolute.expand_as(x).contiguous()
        for block, tables in zip(sam.blocks, positions.relative, strict=True):
            attention, heads = block.attn, (3, -1, HEAD_SIZE)
            qkv = attention.qkv(_add_and_norm(block.norm1, x, delta)).unflatten(-1, heads)
            # SAM pads windows with zeros after the norm, which the projection turns into its bias.
            attended = relpos_attention(qkv, attention.qkv.bias.view(heads), *tables)
            normed = _add_and_norm(block.norm2, x, attention.proj(attended.flatten(-2)))
            delta = block.mlp.lin2(_activated(block.mlp.lin1, normed))
        x += delta

        narrow, first_norm, mix, second_norm = sam.neck
        x = _norm(first_norm, narrow.forward_native(x.permute(0, 3, 1, 2)))
        return sam.net_3(sam.net_2(_norm(second_norm, mix(x))))

    def _positions_for(self, side: int) -> _Positions:
        if side not in self._positions:
            sam = self._sam
            self._positions[side] = _Positions(
                sam.get_abs_pos(sam.pos_embed, side).contiguous(),
                [
                    (
                        _by_distance(block.attn.rel_pos_h, block.window_size or side),
                        _by_distance(block.attn.rel_pos_w, block.window_size or side),
                    )
                    for block in sam.blocks
                ],
            )
        return self._positions[side]


def _by_distance(table: torch.Tensor, window: int) -> torch.Tensor:
    """`table` resized by vLLM for this window: [2 * window - 1, head size]."""
    pairs = get_rel_pos(window, window, table)  # [query, key, head size]
    return torch.cat([pairs[0].flip(0), pairs[1:, 0]])


def _add_and_norm(norm: Any, x: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    return add_layer_norm(x, delta, norm.weight, norm.bias, norm.eps)


def _activated(linear: Any, x: torch.Tensor) -> torch.Tensor:
    """GELU inside the product. cuBLAS's is within 5e-4 of the exact one, and rounds only once."""
    if x.dtype == torch.float32:
        return functional.gelu(linear(x))
    rows = torch._addmm_activation(linear.bias, x.flatten(0, -2), linear.weight.T, use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])


def _norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    x = functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], norm.weight, norm.bias, norm.eps)
    return x.permute(0, 3, 1, 2)
