"""Bans in the model's own logits on the V2 runner, if nothing else in the step changes them.

The sampler would first copy them to float32, which takes far longer than the ban.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.sampler import Sampler

from galley.server.engine.base.patching import wrap
from galley.server.engine.features.blocker.processors import V2Blocker


def install() -> None:
    wrap(Sampler, "apply_sampling_params", ban_without_a_copy)


def ban_without_a_copy(
    stock: Any, sampler: Any, logits: torch.Tensor, *args: Any, **keywords: Any
) -> torch.Tensor:
    processed: torch.Tensor = stock(sampler, logits, *args, **keywords)
    if processed is not logits:  # The processors have run, and the blocker is one.
        return processed
    row_slots, _, slots, _, inputs, depths, *_ = args
    for blocker in sampler.logits_processors:
        if isinstance(blocker, V2Blocker) and blocker.applies_to(slots):
            if sampler.get_logprobs_dims(slots) is not None:  # They are taken before any ban.
                processed = logits.to(torch.float32, copy=True)
            blocker.ban(processed, row_slots, depths, inputs)
    return processed
