"""Gives eager mode vLLM's C++ norm, in place of a dozen small steps."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNorm

from galley.server.engine.base.patching import wrap

# The kernels take rows of whole vectors.
_VECTOR = 32


def install() -> None:
    wrap(RMSNorm, "forward_cpu", normalise)


def normalise(stock: Any, norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    """With a residual it overwrites both inputs, as vLLM's layer does on a GPU."""
    weight = norm.weight
    plain = norm.has_weight and norm.variance_size_override is None
    if not (plain and _fits(x, weight.dtype)):
        return stock(norm, x, residual)
    if residual is None:
        out = torch.empty_like(x)
        torch.ops._C.rms_norm.default(out, x, weight, norm.variance_epsilon)
        return out
    if residual is x or residual.shape != x.shape or not _fits(residual, x.dtype):
        return stock(norm, x, residual)
    torch.ops._C.fused_add_rms_norm.default(x, residual, weight, norm.variance_epsilon)
    return x, residual


def _fits(x: torch.Tensor, dtype: torch.dtype) -> bool:
    return x.dim() == 2 and x.dtype == dtype and x.is_contiguous() and not x.shape[1] % _VECTOR
