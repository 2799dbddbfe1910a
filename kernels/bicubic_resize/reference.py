"""The specification of `resize`, in plain integer torch."""

import torch

from .weights import FRACTION_BITS, table


def resize(image: torch.Tensor, width: int, height: int) -> torch.Tensor:
    """See `kernel.resize`."""
    wide = _resize_rows(image.transpose(0, 1).contiguous(), width).transpose(0, 1)
    return _resize_rows(wide.contiguous(), height)


def _resize_rows(image: torch.Tensor, target: int) -> torch.Tensor:
    first, *taps = table(len(image), target).to(image.device).unbind(1)
    total = sum(
        image[(first + tap).clamp(max=len(image) - 1)].int() * weight[:, None, None]
        for tap, weight in enumerate(taps)
    )
    rounded: torch.Tensor = (total + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS
    return rounded.clamp(0, 255).to(torch.uint8)
