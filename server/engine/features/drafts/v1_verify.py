"""Verifies drafts on a CPU: each position draws its token, and a draft passes while it agrees.

So a seed gives the same reply whatever was drafted, and nothing is drawn past a miss. vLLM would
make a vocabulary's worth of noise for each request, in case its draft fails.
"""

import dataclasses
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.rejection_sampler import PLACEHOLDER_TOKEN_ID, RejectionSampler

from galley.server.engine.base.patching import wrap

Generators = dict[int, torch.Generator]


class Verifier:
    """Each method that takes `stock` wraps vLLM's function of the same name."""

    def __init__(self) -> None:
        self._generators: Generators = {}  # of the rows that have drafts
        self._sampler: Any = None

    def install(self) -> None:
        wrap(RejectionSampler, "forward", self.forward)
        wrap(rejection_sampler, "rejection_sample", self.rejection_sample)

    def forward(
        self, stock: Any, owner: Any, drafts: Any, probs: Any, logits: Any, sampling: Any
    ) -> Any:
        """vLLM samples the token after a draft first. It gets a copy that is that far ahead."""
        counts, self._sampler = drafts.num_draft_tokens, owner.sampler
        self._generators = {row: each for row, each in sampling.generators.items() if counts[row]}
        if self._generators:
            ahead = {row: each.clone_state() for row, each in self._generators.items()}
            for row, generator in ahead.items():
                for _ in range(counts[row]):
                    self._sampler.topk_topp_sampler(logits[:1], {0: generator}, None, None)
            sampling = dataclasses.replace(sampling, generators=sampling.generators | ahead)
        return stock(owner, drafts, probs, logits, sampling)

    def rejection_sample(
        self, stock: Any, drafts: Any, counts: list[int], *args: Any, **keywords: Any
    ) -> Any:
        longest, ends, _, logits, last_tokens, sampling = args
        if sampling.all_greedy:
            return stock(drafts, counts, *args, **keywords)
        lengths = torch.tensor(counts)
        out = torch.full((len(counts), longest + 1), PLACEHOLDER_TOKEN_ID, dtype=torch.int32)
        passing = torch.ones(len(counts), dtype=torch.bool)
        for depth in range(longest):
            if not len(rows := (passing & (lengths > depth)).nonzero()[:, 0]):
                break
            at = (ends - lengths)[rows] + depth
            out[rows, depth] = self._draw(logits[at], rows.tolist(), sampling.temperature[rows])
            passing[rows] = out[rows, depth] == drafts[at]
        out[passing, lengths[passing]] = last_tokens[passing, 0]
        for row, generator in self._generators.items():
            if passing[row]:
                generator.set_state(sampling.generators[row].get_state())
        return out

    def _draw(self, logits: torch.Tensor, rows: list[int], temperatures: torch.Tensor) -> Any:
        own = {at: self._generators[row] for at, row in enumerate(rows) if row in self._generators}
        drawn, _ = self._sampler.topk_topp_sampler(logits, own, None, None)
        return torch.where(temperatures == 0, self._sampler.greedy_sample(logits), drawn).int()
