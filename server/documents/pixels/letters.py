"""A small network that tells which way the letters in a patch of a page face.

`python -m tools.letters` trains it. A patch's class is the number of clockwise quarter turns that
set it upright, plus 4 if it is mirrored, or NO_TEXT. It knows letters of 11 to 28 pixels.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WEIGHTS = Path(__file__).with_suffix(".npz")
SIDE = 40
NO_TEXT = 8
# Each convolution's channels, kernel and stride.
LAYERS = ((24, 5, 2), (48, 3, 2), (64, 3, 1), (64, 3, 1))


def standardised(patches: NDArray[np.generic]) -> Floats:
    """[N, SIDE, SIDE] of grey. Ink comes out positive, whatever its colour and strength."""
    values = patches.astype(np.float32)
    values -= values.mean((1, 2), keepdims=True)
    squares = values * values
    sign = np.sign((squares * values).sum((1, 2), keepdims=True))
    values *= sign / (np.sqrt(squares.mean((1, 2), keepdims=True)) + 1)
    return values


def classify(patches: Floats) -> Floats:
    """The probability of each class, [N, 9], for standardised patches."""
    weights, values = _weights(), patches[..., None]
    for index, (channels, kernel, stride) in enumerate(LAYERS):
        windows = sliding_window_view(values, (1, kernel, kernel, 1))[:, ::stride, ::stride]
        kernels = weights[f"kernel{index}"]  # [kernel * kernel * channels before, channels]
        rows = np.moveaxis(windows, 3, -1).reshape(-1, len(kernels))
        values = np.maximum(rows @ kernels + weights[f"bias{index}"], 0)
        values = values.reshape(*windows.shape[:3], channels)
    logits = values.mean((1, 2)) @ weights["kernel"] + weights["bias"]
    odds: Floats = np.exp(logits - logits.max(1, keepdims=True))
    odds /= odds.sum(1, keepdims=True)
    return odds


@cache
def _weights() -> dict[str, Floats]:
    with np.load(WEIGHTS) as arrays:
        return {name: arrays[name].astype(np.float32) for name in arrays}
