"""Lets the blocker see drafts on the V1 runner, which gives processors only the last row."""

from typing import Any

import torch
from vllm.v1.sample.logits_processor import BUILTIN_LOGITS_PROCESSORS, LogitsProcessors
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.worker import gpu_model_runner

from galley.server.engine.base.patching import wrap
from galley.server.engine.features.blocker.processors import V1Blocker


def install() -> None:
    wrap(gpu_model_runner, "build_logitsprocs", _with_blocker)
    wrap(RejectionSampler, "forward", _with_drafts)
    wrap(RejectionSampler, "apply_logits_processors", _on_draft_rows)


def _with_blocker(stock: Any, config: Any, device: Any, pinned: bool, *_: Any) -> Any:
    """vLLM refuses any processor beside drafts. The blocker is the only one here."""
    kinds = (*BUILTIN_LOGITS_PROCESSORS, V1Blocker)
    return LogitsProcessors(kind(config, device, pinned) for kind in kinds)


def _with_drafts(stock: Any, self: Any, drafts: Any, probs: Any, logits: Any, sampling: Any) -> Any:
    blocker = _find(sampling)
    blocker.drafts = [
        each.tolist() for each in drafts.draft_token_ids.split(drafts.num_draft_tokens)
    ]
    try:
        return stock(self, drafts, probs, logits, sampling)
    finally:
        blocker.drafts = []


def _on_draft_rows(stock: Any, self: Any, logits: torch.Tensor, sampling: Any, drafts: Any) -> Any:
    return _find(sampling).apply_to_drafts(stock(self, logits, sampling, drafts))


def _find(sampling: Any) -> V1Blocker:
    return next(each for each in sampling.logitsprocs.all if isinstance(each, V1Blocker))
