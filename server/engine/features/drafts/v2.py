"""The look-up in the V2 runner's worker. A step is one launch, and the host never waits for it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from galley.kernels.lookup_draft import CERTAIN, STATE_WIDTH, Drafts, Sources, reference
from galley.server.engine.base.patching import wrap
from galley.server.engine.features.drafts import lengths, references
from galley.server.engine.features.drafts.steps import Proposal

# The step's width is fixed by then, so even an unlikely token is worth drafting.
FLOOR = CERTAIN // 64


class Lookup:
    """The references and the drafter's state, by the runner's slots."""

    def __init__(self, config: Any, device: torch.device, states: Any) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.states, self.device, self.last_id = states, device, states.vocab_size - 1
        slots, longest = states.max_num_reqs, config.num_speculative_tokens
        self.sources = Sources(
            tokens=states.all_token_ids.gpu,
            ends=states.total_len.gpu,
            references=zeros(slots, references.capacity(config.model_config)),
            lengths=zeros(slots),
            states=zeros(slots, STATE_WIDTH),
        )
        # The tokens, at two of these each, then their origins: one copy brings both to the host.
        self._sent = zeros(3 * slots * longest)
        self._chances, self._counts = zeros(slots * longest), zeros(slots)
        self._views = functools.cache(self._make_views)
        self._draft = _implementation(device)
        self.seeded = np.zeros(slots, bool)
        self.proposal: Proposal | None = None
        # The kernel compiles now. No row has sampled, so nothing is drafted.
        self.draft(zeros(1, dtype=torch.int64), zeros(1), longest)

    def admit(self, name: str, params: Any) -> None:
        """For a new request, or one that was preempted. Its slot was another's."""
        slot, sources = self.states.req_id_to_index[name], self.sources
        tokens = references.read(params).tokens[: sources.references.shape[1]]
        if len(tokens):
            async_tensor_h2d(tokens, out=sources.references[slot, : len(tokens)])
        sources.lengths[slot].fill_(len(tokens))
        sources.states[slot].zero_()
        self.seeded[slot] = params.seed is not None and params.temperature > 0

    def draft(self, slots: torch.Tensor, sampled: torch.Tensor, length: int) -> Drafts:
        """Its tokens may be ids that the model cannot embed, such as a prompt has for an image."""
        out, _ = self._views(len(slots), length)
        self._draft(self.sources, slots, sampled, out, FLOOR)
        return out

    def publish(self, names: list[str], length: int) -> None:
        """The copy is done when the next step's output is, which is queued behind it."""
        _, sent = self._views(len(names), length)
        copied, size = sent.to("cpu", non_blocking=True, copy=True).numpy(), len(names) * length
        tokens, origins = copied[: 2 * size].view(np.int64), copied[2 * size :]
        self.proposal = Proposal(names, tokens.reshape(-1, length), origins.reshape(-1, length))

    def _make_views(self, rows: int, length: int) -> tuple[Drafts, torch.Tensor]:
        size = rows * length
        sent = self._sent[: 3 * size]
        parts = sent[: 2 * size].view(torch.int64), self._chances[:size], sent[2 * size :]
        tokens, chances, origins = (part.view(rows, length) for part in parts)
        return Drafts(tokens, chances, origins, self._counts[:rows]), sent


class Speculator(NgramGPUSpeculator):
    """It has no graph of its own: a replay would take more calls than the one launch in it."""

    def __init__(self, config: Any, lookup: Lookup) -> None:
        super().__init__(config, lookup.device, lookup.states)
        self.lookup = lookup

    @override
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *_: Any,
        **keywords: Any,
    ) -> torch.Tensor:
        drafts: torch.Tensor = self.drafts[: input_batch.num_reqs]
        if not keywords.get("dummy_run"):
            # At a length of 0 one token is still guessed, for the scheduler to judge.
            length = max(keywords["num_speculative_tokens"], 1)
            found = self.lookup.draft(input_batch.idx_mapping, num_sampled, length)
            self.lookup.publish(input_batch.req_ids, length)
            torch.clamp(found.tokens, 0, self.lookup.last_id, out=drafts[:, :length])
        return drafts


class Worker:
    """Each method that takes `stock` wraps vLLM's function of the same name."""

    lookup: Lookup

    def __init__(self, *, with_mtp: bool) -> None:
        self._with_mtp = with_mtp
        self._has_seeds = False

    def install(self) -> None:
        wrap(model_runner, "RequestState", _on_the_device)
        wrap(model_runner, "init_speculator", self.init_speculator)
        wrap(GPUModelRunner, "add_requests", self.add_requests)
        wrap(GPUModelRunner, "sample_tokens", self.sample_tokens)
        wrap(rejection_sampler, "rejection_sample", self.rejection_sample)
        if not self._with_mtp:
            wrap(GPUModelRunner, "_dummy_sampler_run", _with_room_for_logits)

    def init_speculator(self, stock: Any, config: Any, device: torch.device, states: Any) -> Any:
        self.lookup = Lookup(config, device, states)
        if not self._with_mtp:
            return Speculator(config, self.lookup)
        mtp: BaseSpeculator = stock(config, device, states)
        wrap(mtp, "propose", self.propose)
        return mtp

    def propose(self, stock: Any, input_batch: Any, *args: Any, **keywords: Any) -> torch.Tensor:
        """MTP's drafts, with the look-up's in the rows where it is sure of them."""
        drafts: torch.Tensor = stock(input_batch, *args, **keywords)
        if not keywords.get("dummy_run") and (length := keywords["num_speculative_tokens"]):
            num_sampled = args[4]
            found = self.lookup.draft(input_batch.idx_mapping, num_sampled, length)
            sure = found.chances[:, -1:] >= int(CERTAIN * lengths.BETTER_THAN_MTP**length)
            tokens = found.tokens.clamp(0, self.lookup.last_id)
            drafts[:, :length] = torch.where(sure, tokens, drafts[:, :length])
            found.origins.mul_(sure)
            self.lookup.publish(input_batch.req_ids, length)
        return drafts

    def add_requests(self, stock: Any, runner: GPUModelRunner, step: Any) -> None:
        stock(runner, step)
        for request in step.scheduled_new_reqs:
            self.lookup.admit(request.req_id, request.sampling_params)

    def sample_tokens(self, stock: Any, runner: GPUModelRunner, grammar_output: Any) -> Any:
        if (state := runner.execute_model_state) is None:
            return stock(runner, grammar_output)
        self._has_seeds = bool(self.lookup.seeded[state.input_batch.idx_mapping_np].any())
        earlier, self.lookup.proposal = self.lookup.proposal, None
        output = stock(runner, grammar_output)
        output.model_runner_output.galley_proposal = earlier
        return output

    def rejection_sample(
        self, stock: Any, logits: torch.Tensor, *args: Any, **keywords: Any
    ) -> Any:
        """A seed must give the same reply whatever was drafted, and however long the draft was.

        So each row draws its token as it would without drafts, and only that token can pass.
        """
        if self._has_seeds:
            positions, _, slots, _, temperatures, seeds = args[3:9]
            chosen = gumbel_sample(
                logits, slots, temperatures, seeds, positions,
                apply_temperature=False, is_drafting=False, use_fp64=keywords["use_fp64"],
            )  # fmt: skip
            logits = torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)
        return stock(logits, *args, **keywords)


def _on_the_device(stock: Any, **keywords: Any) -> Any:
    """Under MTP vLLM would keep the requests' tokens in the host's memory."""
    return stock(**keywords | {"use_dense_all_token_ids": True})


def _with_room_for_logits(stock: Any, runner: GPUModelRunner, hidden_states: torch.Tensor) -> None:
    """vLLM sizes the cache after sampling one row for each request, but drafts have rows too."""
    most = runner.max_num_reqs * runner.decode_query_len
    rows = max(min(most, lengths.widest_step(runner.vllm_config)) - len(hidden_states), 0)
    # The model's logits, and the sampler's copy in float32.
    room = torch.empty(rows, runner.vocab_size, 6, dtype=torch.uint8, device=runner.device)
    stock(runner, hidden_states)
    del room


def _implementation(device: torch.device) -> Callable[..., None]:
    if device.type == "cpu":
        return reference.draft
    from galley.kernels.lookup_draft import kernel

    return kernel.draft
