"""A logits processor for each model runner. The frontend imports this too, without Triton."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from typing_extensions import override
from vllm.v1.sample import logits_processor as v1
from vllm.v1.worker.gpu.sample import logits_processor as v2

from galley.kernels.ngram_blocker import RULE_WIDTH, History, Rule, reference
from galley.server.engine.features.blocker.request import read_rule


class NgramBlocker(v1.LogitsProcessor, v2.LogitsProcessor):
    """The class that vLLM is given. Both runners accept it, and each gets its own processor.

    The runner is only known once vLLM's config is built, which is after this class is named in it.
    """

    def __new__(cls, vllm_config: Any, *arguments: Any) -> Any:
        chosen = V2Blocker if vllm_config.use_v2_model_runner else V1Blocker
        return chosen(vllm_config, *arguments)

    @classmethod
    @override
    def validate_params(cls, sampling_params: Any) -> None:
        read_rule(sampling_params.extra_args)


class V2Blocker(v2.LogitsProcessor):
    """Reads the runner's own token table: a step uploads nothing and never waits."""

    runner = "v2"

    def __init__(self, vllm_config: Any, states: Any) -> None:
        self.states = states
        self.implementation, self.block = _implementation(
            states.device, vllm_config.model_config.head_dtype
        )
        self.host_rules = np.zeros((states.max_num_reqs, RULE_WIDTH), np.int32)
        self.active = np.zeros(states.max_num_reqs, bool)
        self.rules = _upload(self.host_rules, states.device)
        self.stale = False

    @override
    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        rule = read_rule(sampling_params.extra_args)
        packed = rule.packed()
        # Most requests bring the recipe's rule, which the slot already holds.
        if self.host_rules[req_idx].tolist() != packed:
            self.host_rules[req_idx] = packed
            self.active[req_idx] = rule.size > 0
            self.stale = True
        return False  # True would have the sampler copy every logit to float32. See v2.py.

    @override
    def apply_staged_writes(self) -> None:
        if self.stale:
            self.rules = _upload(self.host_rules, self.states.device)
            self.stale = False

    @override
    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if self.applies_to(ctx.idx_mapping_np):
            self.ban(logits, ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids)
        return logits

    def applies_to(self, slots: npt.NDArray[np.intp]) -> bool:
        return bool(np.count_nonzero(self.active[slots]))

    def ban(self, logits: torch.Tensor, *rows: torch.Tensor) -> None:
        """`rows` are each row's slot, its depth in a draft, and its input token."""
        states = self.states
        # Not prefill_len, which grows when a request is preempted.
        written = states.all_token_ids.gpu, states.prompt_len.gpu, states.total_len.gpu
        self.block(logits, History(self.rules, *written, *rows))


class V1Blocker(v1.LogitsProcessor):
    """This runner keeps outputs in Python lists, so each step sends their windows to the device."""

    runner = "v1"

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self.device = device
        self.implementation, self.block = _implementation(device)
        self.requests: dict[int, tuple[Rule, list[int]]] = {}  # by row; the lists are live
        self.rules: torch.Tensor | None = None
        self.drafts: list[list[int]] = []  # by row, during a step that verifies any

    @override
    def is_argmax_invariant(self) -> bool:
        return False

    @override
    def update_state(self, batch_update: Any) -> None:
        if v1.process_dict_updates(self.requests, batch_update, self._track):
            self.rules = None

    @staticmethod
    def _track(params: Any, prompt: Any, output: list[int]) -> tuple[Rule, list[int]] | None:
        rule = read_rule(params.extra_args)
        return (rule, output) if rule.size else None

    @override
    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """A row for each request: the one after its draft, if it has any."""
        if not self.requests:
            return logits
        if self.rules is None or len(self.rules) != len(logits):
            rules = np.zeros((len(logits), RULE_WIDTH), np.int32)
            for row, (rule, _) in self.requests.items():
                rules[row] = rule.packed()
            self.rules = _upload(rules, self.device)
        windows = {
            row: output[-rule.window :] + (self.drafts[row] if self.drafts else [])
            for row, (rule, output) in self.requests.items()
        }
        return self._ban(logits, self.rules, windows)

    def apply_to_drafts(self, logits: torch.Tensor) -> torch.Tensor:
        """A row for each draft token, which sees the draft up to that token."""
        rules, windows = np.zeros((len(logits), RULE_WIDTH), np.int32), {}
        starts = [0, *itertools.accumulate(map(len, self.drafts))]
        for request, (rule, output) in self.requests.items():
            for depth, row in enumerate(range(starts[request], starts[request + 1])):
                rules[row] = rule.packed()
                windows[row] = output[-rule.window :] + self.drafts[request][:depth]
        return self._ban(logits, _upload(rules, self.device), windows) if windows else logits

    def _ban(
        self, logits: torch.Tensor, rules: torch.Tensor, windows: dict[int, list[int]]
    ) -> torch.Tensor:
        rows = len(logits)
        tokens = np.zeros((rows, max(1, *map(len, windows.values()))), np.int32)
        bounds = np.zeros((2, rows), np.int32)
        for row, window in windows.items():
            tokens[row, : len(window)] = window
            bounds[1, row] = len(window)
        zeros, ends = _upload(bounds, self.device)
        slots = torch.arange(rows, device=self.device)
        history = History(rules, _upload(tokens, self.device), zeros, ends, slots, zeros, zeros)
        self.block(logits, history)
        return logits


def report(worker: Any) -> dict[str, Any]:
    runner = worker.model_runner
    if not worker.vllm_config.use_v2_model_runner:
        processors = runner.input_batch.logitsprocs.all
    elif runner.is_last_pp_rank:
        processors = getattr(runner.sampler, "logits_processors", ())
    else:
        return {"runner": "v2", "implementation": "none: this pipeline stage does not sample"}
    for processor in processors:
        if isinstance(processor, V1Blocker | V2Blocker):
            return {"runner": processor.runner, "implementation": processor.implementation}
    raise RuntimeError(
        "The n-gram blocker is not among the sampler's logits processors: vLLM does not run custom "
        "ones for this model or device. Serve it with a recipe that has no `blocker`."
    )


def _implementation(
    device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[str, Callable[[torch.Tensor, History], None]]:
    if device.type == "cpu":
        return "torch", reference.block_ngrams
    from galley.kernels.ngram_blocker import kernel

    # One idle row, so that the kernel compiles now and not inside the first request.
    rules = torch.zeros(1, RULE_WIDTH, dtype=torch.int32, device=device)
    zero = rules[0, :1]
    idle = History(rules, rules, zero, zero, zero.long(), zero, zero)
    for each in {torch.float32, dtype}:
        kernel.block_ngrams(torch.zeros(1, 1, dtype=each, device=device), idle)
    return "triton", kernel.block_ngrams


def _upload(array: npt.NDArray[np.int32], device: torch.device) -> torch.Tensor:
    """A copy on `device`. It goes through pinned memory, or the host might wait for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor.clone()
    return tensor.pin_memory().to(device, non_blocking=True)
