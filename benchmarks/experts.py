"""Tunes vLLM's expert kernel for DeepSeek-OCR on this GPU, and times it beside the default.

    python -m benchmarks.experts [--write FOLDER]

Tokens go to experts at random. `--write server/engine/features/experts/tuned` ships the result.
"""

import argparse
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts, get_config_file_name

from benchmarks.timing import graph_us
from support import results
from support.shapes import SHAPES

LAYER = SHAPES["deepseek-ocr"]["language_config"]
EXPERTS, CHOSEN = LAYER["n_routed_experts"], LAYER["num_experts_per_tok"]
WIDTH, INNER = LAYER["hidden_size"], LAYER["moe_intermediate_size"]
TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# The most tokens that a tile's height may suit, the fewest, and what to try with it.
_SPACE = (
    (256, 1, [16], [32, 64, 128], [64, 128, 256], [1], [4], [3, 5]),
    (512, 128, [32], [64, 128], [64, 128], [1], [4], [3, 4]),
    (4096, 256, [64], [128, 256], [64], [1, 8], [4, 8], [3, 4]),
    (8192, 1024, [128], [128, 256], [64], [1, 8], [8], [3, 4, 5]),
)


def candidates(tokens: int) -> list[dict[str, int]]:
    spaces = [values for most, fewest, *values in _SPACE if fewest <= tokens <= most]
    tries = itertools.chain.from_iterable(itertools.product(*values) for values in spaces)
    return [dict(zip(_KEYS, values, strict=True)) for values in tries]


@cache
def weights(layer: int) -> list[torch.Tensor]:
    shapes = ((EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER))
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 32 for shape in shapes]


@cache
def inputs(tokens: int, layer: int) -> tuple[torch.Tensor, ...]:
    shares, chosen = torch.randn(tokens, EXPERTS, device="cuda").softmax(-1).topk(CHOSEN)
    states = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device="cuda")
    return states, *weights(layer), shares, chosen.int()


def run(config: dict[str, int] | None, tokens: int, layers: int = 1) -> list[torch.Tensor]:
    with override_config(config):
        return [fused_experts(*inputs(tokens, layer)) for layer in range(layers)]


def compiles(job: tuple[int, dict[str, int]]) -> bool:
    try:
        run(job[1], job[0])
    except OutOfResources:
        return False
    return True


def layer_us(config: dict[str, int] | None, tokens: int) -> float:
    """Over three layers, so that even one token's experts do not stay in the L2 cache."""
    return graph_us(partial(run, config, tokens, 3), calls=2, repeats=3) / 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a folder for vLLM's configuration file")
    args, recorder = results.parse("experts", parser, free=["write"])
    jobs = [(tokens, config) for tokens in TOKENS for config in candidates(tokens)]
    jobs.sort(key=lambda job: list(job[1].values()))
    # Compiling takes far longer than timing. This process has not touched the GPU yet.
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        usable = list(itertools.compress(jobs, pool.map(compiles, jobs, chunksize=4)))
    tuned, rows = {}, []
    for tokens in TOKENS:
        tries = [config for count, config in usable if count == tokens]
        best = tuned[tokens] = min(tries, key=lambda config: layer_us(config, tokens))
        torch.testing.assert_close(run(best, tokens), run(None, tokens), atol=0.02, rtol=0.02)
        # Timed again: the least of many timings is biased.
        ours, stock = layer_us(best, tokens), layer_us(None, tokens)
        rows.append((tokens, stock, ours, ours / stock))
    recorder.save("layer", rows, ("tokens", "vLLM's default, µs", "tuned, µs", "tuned / default"))
    if args.write:
        text = json.dumps(tuned).replace("}, ", "},\n ")
        (args.write / get_config_file_name(EXPERTS, INNER, None)).write_text(f"{text}\n")


if __name__ == "__main__":
    main()
