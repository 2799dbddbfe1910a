"""The specification of add_layer_norm."""

import torch


def add_layer_norm(
    stream: torch.Tensor, delta: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `delta` to `stream` in place, and return the layer norm of the sum's last axis."""
    stream += delta
    return torch.nn.functional.layer_norm(stream, weight.shape, weight, bias, eps)
