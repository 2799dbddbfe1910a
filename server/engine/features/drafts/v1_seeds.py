"""On a CPU, a seed gives the same reply whatever was drafted.

Each position draws from the request's generator once and in order, as it would without drafts. A
draft token passes if it is the one that was drawn.
"""

import dataclasses
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.rejection_sampler import PLACEHOLDER_TOKEN_ID, RejectionSampler

from galley.server.engine.base.patching import wrap


class Seeds:
    """Each method that takes `stock` wraps vLLM's function of the same name."""

    def __init__(self) -> None:
        self._generators: dict[int, torch.Generator] = {}  # of the rows that have drafts
        self._sampler: Any = None

    def install(self) -> None:
        wrap(RejectionSampler, "forward", self.forward)
        wrap(rejection_sampler, "rejection_sample", self.rejection_sample)

    def forward(
        self, stock: Any, owner: Any, drafts: Any, probs: Any, logits: Any, sampling: Any
    ) -> Any:
        """vLLM samples the token after a draft first. It gets a copy that is that far ahead."""
        counts, self._sampler = drafts.num_draft_tokens, owner.sampler.topk_topp_sampler
        self._generators = {row: each for row, each in sampling.generators.items() if counts[row]}
        if self._generators:
            ahead = {row: each.clone_state() for row, each in self._generators.items()}
            for row, generator in ahead.items():
                for _ in range(counts[row]):
                    self._draw(logits[0], generator)
            sampling = dataclasses.replace(sampling, generators=sampling.generators | ahead)
        return stock(owner, drafts, probs, logits, sampling)

    def rejection_sample(
        self, stock: Any, drafts: Any, counts: list[int], *args: Any, **keywords: Any
    ) -> Any:
        _, ends, _, logits, last_tokens, sampling = args
        after_last = {row: sampling.generators[row].get_state() for row in self._generators}
        out = stock(drafts, counts, *args, **keywords)
        for row, generator in self._generators.items():
            out[row] = PLACEHOLDER_TOKEN_ID
            for depth, at in enumerate(range(ends[row] - counts[row], ends[row])):
                out[row, depth] = self._draw(logits[at], generator)
                if out[row, depth] != drafts[at]:
                    break
            else:
                out[row, counts[row]] = last_tokens[row, 0]
                generator.set_state(after_last[row])
        return out

    def _draw(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        return int(self._sampler(logits[None], {0: generator}, None, None)[0])
