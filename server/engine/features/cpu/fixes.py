"""Fixes for bugs in vLLM's CPU worker."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm import _custom_ops
from vllm.distributed import get_pp_group
from vllm.model_executor.models.idefics2_vision_model import Idefics2Encoder
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from galley.server.engine.base.patching import patch, wrap


def install() -> None:
    wrap(CPUModelRunner, "sample_tokens", sample_tokens)
    wrap(CPUModelRunner, "load_model", _load_model)
    wrap(_custom_ops, "causal_conv1d_fwd_cpu", _convolve)
    wrap(rejection_sampler, "apply_sampling_constraints", _constrain_if_any)
    wrap(Idefics2Encoder, "forward", _tile_by_tile)
    patch(rejection_sampler, "expand_batch_to_tokens", _for_each_token)


def report(runner: Any) -> dict[str, Any]:
    # Three draft tokens of two requests, each of which must get its own request's temperature.
    sampling = SimpleNamespace(all_greedy=False, top_k=None, top_p=None)
    sampling.temperature, ends = torch.tensor([0.5, 0.25]), torch.tensor([1, 3])
    scaled = rejection_sampler.apply_sampling_constraints(torch.ones(3, 1), ends, sampling)
    if scaled.flatten().tolist() != [2, 4, 4]:
        raise RuntimeError("vLLM's rejection sampler gives draft tokens the wrong temperature.")
    stage = get_pp_group().rank_in_group
    if stage and runner.intermediate_tensors is None:
        raise RuntimeError(f"Pipeline stage {stage} has no input buffers. Remove --enforce-eager.")
    return {"stage": stage}


def sample_tokens(stock: Any, runner: Any, *args: Any, **keywords: Any) -> Any:
    """vLLM samples a token for a partly read prompt, then rewinds the request's seeded generator.

    A CPU generator cannot be rewound, so here such a request does not draw from its generator.
    """
    generators = runner.input_batch.generators  # The sampler holds this same dict.
    discarded = runner.discard_request_mask.np
    aside = {row: generators.pop(row) for row in list(generators) if discarded[row]}
    try:
        return stock(runner, *args, **keywords)
    finally:
        generators.update(aside)


def _load_model(stock: Any, runner: CPUModelRunner, *args: Any, **keywords: Any) -> None:
    """vLLM makes a later pipeline stage's input buffers in a warm-up that eager mode skips."""
    stock(runner, *args, **keywords)
    if not get_pp_group().is_first_rank:
        buffers = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
        )
        patch(runner, "intermediate_tensors", buffers)


def _tile_by_tile(
    stock: Any, encoder: Any, inputs_embeds: torch.Tensor, attention_mask: Any = None
) -> Any:
    """A batch's activations take gigabytes, which the allocator maps anew for every operator."""
    tiles = inputs_embeds.split(1)
    masks = [None] * len(tiles) if attention_mask is None else attention_mask.split(1)
    return torch.cat([stock(encoder, *pair) for pair in zip(tiles, masks, strict=True)])


def _convolve(stock: Any, *, x: torch.Tensor, **rest: Any) -> Any:
    """vLLM's kernel checks the stride between tokens, which is arbitrary for a single token."""
    if x.shape[1:] == (1,):
        x = x.new_empty(1, len(x)).copy_(x.T).T
    return stock(x=x, **rest)


def _constrain_if_any(stock: Any, logits: torch.Tensor, *rest: Any) -> Any:
    """vLLM's top_k crashes in a step that has no draft tokens."""
    return stock(logits, *rest) if len(logits) else logits


def _for_each_token(
    values: torch.Tensor, ends: torch.Tensor, total: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeat each request's value for its draft tokens, which end at `ends`.

    vLLM's CPU version writes into a temporary copy, so the sampler reads uninitialised memory.
    """
    counts = ends.diff(prepend=ends.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(counts, output_size=total)
