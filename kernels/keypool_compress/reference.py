"""KeyPool compression in plain torch: the specification of `kernel.compress`."""

import torch

from galley.kernels.keypool_compress.contract import DIM


def merge(keys: torch.Tensor, gates: torch.Tensor, ape: torch.Tensor) -> torch.Tensor:
    """[..., P, 128] to [..., 128]: a softmax over the members, for each channel by itself."""
    return ((gates.float() + ape).softmax(-2) * keys.float()).sum(-2)


def rotate(x: torch.Tensor) -> torch.Tensor:
    """The orthonormal 128-point Hadamard transform, which leaves dot products as they are."""
    shape = x.shape
    for stage in range(7):
        low, high = x.reshape(-1, 2, 1 << stage).unbind(1)
        x = torch.stack([low + high, low - high], 1)
    return x.reshape(shape) * DIM**-0.5


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., 128] to its rotated FP8 form and a power-of-two scale, as keys and queries are kept."""
    rotated = rotate(x.bfloat16().float()).bfloat16().float()
    scale = (rotated.abs().amax(-1).clamp(min=1e-4).double() / 448).log2().ceil().exp2().float()
    return (rotated / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def planes(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the key bytes [pages, E, 128] and the float32 scales [pages, E] of a cache."""
    entries = cache.shape[1]
    pages = cache.view(cache.shape[0], -1)
    keys = pages[:, : entries * DIM].unflatten(1, (entries, DIM))
    return keys, pages[:, entries * DIM :].view(torch.float32)


def compress(
    keys: torch.Tensor,
    gates: torch.Tensor,
    ape: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    tail_slots: torch.Tensor,
    cache: torch.Tensor,
    tails: torch.Tensor,
) -> None:
    """Take the rows one by one: put each in its ring, and compress the ring at a pool's end."""
    pool, ring, entries = ape.shape[0], tails.shape[2], cache.shape[1]
    stored_keys, stored_scales = planes(cache)
    run, previous, stale = 0, (-1, -1), False
    rows = zip(slots.tolist(), tail_slots.tolist(), positions.tolist(), strict=False)
    for row, (slot, tail_slot, position) in enumerate(rows):
        block = tail_slot // ring if 0 <= tail_slot < tails.shape[0] * ring else 0
        run = run + 1 if previous == (block, position - 1) else 1
        if run == 1:
            stale = block == previous[0]
        previous = (block, position)
        if position < 0:
            continue
        has_ring = block > 0 and not stale
        if has_ring:
            tails[block, :, position % ring] = torch.stack([keys[row], gates[row]])
        if position % pool != pool - 1 or not 0 <= slot < cache.shape[0] * entries:
            continue
        if has_ring:
            start = (position + 1 - pool) % ring
            members, member_gates = tails[block, :, start : start + pool]
        elif run >= pool:
            members, member_gates = keys[row + 1 - pool : row + 1], gates[row + 1 - pool : row + 1]
        else:
            continue
        key, scale = quantise(merge(members, member_gates, ape))
        stored_keys[slot // entries, slot % entries] = key.view(torch.uint8)
        stored_scales[slot // entries, slot % entries] = scale
