"""A residual sum and its layer norm. Each value is read once and written once."""

import torch
import triton
import triton.language as tl

_ROWS = 4


@triton.jit(do_not_specialize=["count"])
def _add_layer_norm(
    stream_ptr: tl.tensor, delta_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    out_ptr: tl.tensor, count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, real = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    stream = tl.load(stream_ptr + at, real, 0.0)
    # The norm sees the sum as it is stored, like torch's two operators.
    total = (stream.to(tl.float32) + tl.load(delta_ptr + at, real, 0.0)).to(stream.dtype)
    tl.store(stream_ptr + at, total, real)
    values = total.to(tl.float32)
    centred = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
    weight = tl.load(weight_ptr + columns, columns < WIDTH)
    bias = tl.load(bias_ptr + columns, columns < WIDTH)
    tl.store(out_ptr + at, (scaled * weight + bias).to(stream.dtype), real)


def add_layer_norm(
    stream: torch.Tensor, delta: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    """See the reference. All four tensors are contiguous."""
    if delta.shape != stream.shape or not weight.shape == bias.shape == stream.shape[-1:]:
        raise ValueError(f"the shapes do not fit a stream of {list(stream.shape)}")
    if not all(tensor.is_contiguous() for tensor in (stream, delta, weight, bias)):
        raise ValueError("all tensors must be contiguous")
    out, width = torch.empty_like(stream), len(weight)
    count = stream.numel() // width
    _add_layer_norm[(triton.cdiv(count, _ROWS),)](
        stream, delta, weight, bias, out, count, eps, width, triton.next_power_of_2(width), _ROWS
    )
    return out
