"""A residual sum and its layer norm in DeepSeek-OCR's SAM tower: our kernel against torch's two.

python -m benchmarks.add_layer_norm
"""

import argparse
from functools import partial

import torch

from benchmarks.timing import graph_us
from galley.kernels.add_layer_norm import kernel, reference
from support import results

WIDTH = 768
TOKENS = {"a whole page": 64**2, "12 tiles": 12 * 40**2}


def compare(tokens: int) -> tuple[float, float, float]:
    sizes = ((tokens, WIDTH), (tokens, WIDTH), (WIDTH,), (WIDTH,))
    operands = [torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in sizes]
    ours, theirs = (
        graph_us(partial(each.add_layer_norm, *operands, 1e-6), cold=True)
        for each in (kernel, reference)
    )
    return ours, theirs, ours / theirs


def main() -> None:
    _, recorder = results.parse("add_layer_norm", argparse.ArgumentParser(description=__doc__))
    rows = [(name, *compare(tokens)) for name, tokens in TOKENS.items()]
    recorder.save("layer", rows, ("views", "Galley, µs", "torch, µs", "Galley / torch"))


if __name__ == "__main__":
    main()
