"""The arithmetic of one pool: gated mean, Hadamard rotation, FP8 quantisation."""

import triton
import triton.language as tl


@triton.jit
def write_pools(
    keys: tl.tensor,  # [G] pointers to each pool's first member, were it in the batch
    gates: tl.tensor,
    key_stride: tl.tensor,
    gate_stride: tl.tensor,
    ring: tl.tensor,  # [G] pointers to that member's entry in the ring
    ring_gates: tl.tensor,  # distance from a key in the ring to its gate
    carried: tl.tensor,  # how many leading members are in the ring instead
    ape_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,  # [G], below the capacity; negative to store nothing
    live: tl.tensor,  # [G]; whether the members exist
    POOL: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    channel = tl.arange(0, 128)[None, :]
    top = tl.full((slots.shape[0], 128), float("-inf"), tl.float32)
    for i in tl.range(POOL, loop_unroll_factor=min(POOL, 4)):
        gate = _member(gates, gate_stride, ring + ring_gates, carried, i, live)
        top = tl.maximum(top, gate + _bias(ape_ptr + i * 128))
    mean = tl.zeros_like(top)
    total = tl.zeros_like(top)
    for i in tl.range(POOL, loop_unroll_factor=min(POOL, 4)):
        gate = _member(gates, gate_stride, ring + ring_gates, carried, i, live)
        weight = tl.exp(gate + _bias(ape_ptr + i * 128) - top)
        total += weight
        mean += _member(keys, key_stride, ring, carried, i, live) * weight

    # Both roundings to bfloat16 are part of the stored format.
    key = _hadamard((mean / total).to(tl.bfloat16).to(tl.float32)) * 0.08838834764831845
    key = key.to(tl.bfloat16).to(tl.float32)

    # Adding a full mantissa carries into the exponent unless the value is a power of two.
    least = tl.maximum(tl.max(tl.abs(key), 1), 1e-4) * (1.0 / 448.0)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    inverse = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    quantised = tl.clamp(key * inverse[:, None], -448.0, 448.0).to(tl.float8e4nv)

    wanted, slots = slots >= 0, tl.maximum(slots, 0)
    page = cache_ptr + slots // PAGE * page_stride
    entry = slots % PAGE
    stored = quantised.to(tl.uint8, bitcast=True)
    tl.store((page + entry * 128)[:, None] + channel, stored, mask=wanted[:, None])
    tl.store((page + PAGE * 128).to(tl.pointer_type(tl.int32)) + entry, exponent, mask=wanted)


@triton.jit
def _member(
    batch: tl.tensor,
    stride: tl.tensor,
    ring: tl.tensor,
    carried: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    source = tl.where(i < carried, ring + i * 128, batch + i * stride)
    channel = tl.arange(0, 128)[None, :]
    return tl.load(source[:, None] + channel, mask=live[:, None], other=0.0).to(tl.float32)


@triton.jit
def _bias(row_ptr: tl.tensor) -> tl.tensor:
    """[1, 128], loaded as two halves of eight channels, which is what a thread holds of a key."""
    channel = tl.arange(0, 16)[:, None] * 8 + tl.arange(0, 4)[None, :]
    halves = tl.join(tl.load(row_ptr + channel), tl.load(row_ptr + channel + 4))
    return tl.reshape(tl.permute(halves, (0, 2, 1)), (1, 128))


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    """Unscaled 128-point transform of each row, with strides 1, 2, .. 64 in that order."""
    rows: tl.constexpr = x.shape[0]
    sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    for stage in tl.static_range(7):
        pairs = tl.reshape(x, (rows, 64 >> stage, 2, 1 << stage))
        # Summing the two bit patterns fetches the partner with one shuffle, and exactly.
        bits = pairs.to(tl.int32, bitcast=True)
        partner = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = tl.reshape(partner + sign * pairs, (rows, 128))
    return x
