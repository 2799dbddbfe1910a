"""The filter for one axis, in fixed point."""

import math

import torch

FRACTION_BITS = 22


def table(source: int, target: int) -> torch.Tensor:
    """int32 [target, 1 + taps]: each output's first input, then its weights, padded with zeros.

    The steps are in float64 and in Pillow's order, since a last bit can change a rounded weight.
    """
    scale = source / target
    stretch = max(scale, 1.0)  # Shrinking widens the filter, which prevents aliasing.
    centre = (torch.arange(target, dtype=torch.float64, device="cpu")[:, None] + 0.5) * scale
    first = (centre - 2 * stretch + 0.5).trunc().clamp(min=0)
    end = (centre + 2 * stretch + 0.5).trunc().clamp(max=source)
    inputs = first + torch.arange(2 * math.ceil(2 * stretch) + 1, device="cpu")

    x = ((inputs - centre + 0.5) * (1 / stretch)).abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    weights = torch.where(x < 1, near, far) * ((x < 2) & (inputs < end))
    weights = weights / weights.cumsum(1)[:, -1:] * (1 << FRACTION_BITS)
    return torch.cat([first, (weights + weights.sign() / 2).trunc()], dim=1).int()
