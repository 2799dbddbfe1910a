"""Two passes in integers, across and then down, each rounded to bytes.

out[i] = clip((2^21 + sum over t of weight[i, t] * in[first[i] + t]) >> 22, 0, 255)
"""

import functools

import torch
import triton
import triton.language as tl

from .weights import FRACTION_BITS, table

_BLOCK = 1024


# One compiled form serves every size and address: a new image must never wait for the compiler.
@triton.jit(
    do_not_specialize=["count", "source", "target", "inner", "taps"],
    do_not_specialize_on_alignment=["in_ptr"],
)
def _pass_kernel(  # type: ignore[no-untyped-def]
    in_ptr,
    table_ptr,
    out_ptr,
    count,
    source,
    target,
    inner,
    taps,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """[outer, source, inner] to [outer, target, inner], which has `count` bytes."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = at < count
    line = at // inner
    row_ptr = table_ptr + line % target * (1 + taps)
    first = tl.load(row_ptr)
    start = line // target * source * inner + at % inner
    total = tl.full([BLOCK], 1 << (BITS - 1), tl.int32)
    for tap in range(taps):
        place = tl.minimum(first + tap, source - 1)  # Beyond the edge the weight is zero.
        value = tl.load(in_ptr + start + place * inner, real, 0)
        total += value.to(tl.int32) * tl.load(row_ptr + 1 + tap)
    tl.store(out_ptr + at, tl.minimum(tl.maximum(total >> BITS, 0), 255).to(tl.uint8), real)


def resize(image: torch.Tensor, width: int, height: int) -> torch.Tensor:
    """uint8 [H, W, channels] to [height, width, channels], with no wait for the device."""
    if image.dtype != torch.uint8 or image.ndim != 3 or not image.is_contiguous():
        raise ValueError(
            f"image must be contiguous uint8 [H, W, channels], not {image.dtype} "
            f"{list(image.shape)} with strides {list(image.stride())}"
        )
    rows, columns, channels = image.shape
    if min(rows, columns, channels, width, height) < 1:
        raise ValueError(f"cannot resize {list(image.shape)} to {width} x {height}: one is empty")
    if max(rows, height) * max(columns, width) * channels > 2**31 - _BLOCK:
        raise ValueError(f"{list(image.shape)} to {width} x {height} overflows a 32-bit index")
    return _resize_axis(_resize_axis(image, 1, width), 0, height)


def _resize_axis(image: torch.Tensor, axis: int, target: int) -> torch.Tensor:
    shape = list(image.shape)
    source, shape[axis] = shape[axis], target
    if source == target:
        return image
    out, weights = image.new_empty(shape), _table_on(image.device, source, target)
    sizes = (out.numel(), source, target, out.stride(axis), weights.shape[1] - 1)
    _pass_kernel[(triton.cdiv(out.numel(), _BLOCK),)](
        image, weights, out, *sizes, FRACTION_BITS, _BLOCK
    )
    return out


@functools.lru_cache(256)
def _table_on(device: torch.device, source: int, target: int) -> torch.Tensor:
    weights = table(source, target)
    return weights.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else weights
