"""The blocker behind vLLM's own loaders and request state, against vLLM's own blocker."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.sample import logits_processor as v1
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample import logits_processor as v2
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from galley.server.engine.features import blocker
from galley.server.engine.features.blocker.feature import NgramBlocking
from galley.server.engine.features.blocker.v2 import ban_without_a_copy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB = 50
SLOTS = 4


@pytest.fixture(autouse=True)
def no_pinned_memory_without_a_gpu(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)


def params(size=None, window=None, whitelist=None):
    values = {"ngram_size": size, "window_size": window, "whitelist_token_ids": whitelist}
    return SamplingParams(extra_args={k: v for k, v in values.items() if v is not None} or None)


def banned(logits):
    return [row.isinf().nonzero().flatten().tolist() for row in logits]


def load_v1():
    config = SimpleNamespace(
        use_v2_model_runner=False,
        speculative_config=None,
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
    )
    loaded = v1.build_logitsprocs(config, DEVICE, False, False, [blocker.PROCESSOR])
    return config, loaded


class V2Runner:
    """The steps that vLLM's V2 runner takes around a logits processor."""

    def __init__(self):
        model = SimpleNamespace(head_dtype=torch.float16)
        self.config = SimpleNamespace(use_v2_model_runner=True, model_config=model)
        self.states = RequestState(SLOTS, 64, 64, 3, VOCAB, DEVICE)
        (self.processor,) = v2.build_custom_logits_processors(
            self.config, self.states, False, [blocker.PROCESSOR]
        )
        self.sampler = mock.Mock(logits_processors=[self.processor])
        self.sampler.needs_logits_processing = np.zeros(SLOTS, bool)
        self.sampler.get_logprobs_dims.return_value = None
        self.sampler.sampling_states.apply_top_k_top_p = lambda logits, *_: logits

    def add(self, name, prompt, output, sampling_params):
        states, tokens = self.states, prompt + output
        states.add_request(name, len(prompt), tokens, 0, 16)
        slot = states.req_id_to_index[name]
        self.sampler.needs_logits_processing[slot] = self.processor.add_request(
            slot, sampling_params
        )
        if DEVICE.type == "cuda":
            states.apply_staged_writes()
        else:  # vLLM flushes with a Triton kernel.
            states.prompt_len.copy_to_uva()
            states.all_token_ids.gpu[slot, : len(tokens)] = torch.tensor(tokens)
            states.total_len.gpu[slot] = len(tokens)
        self.processor.apply_staged_writes()

    def step(self, **drafts):
        requests = [self.states.req_id_to_index[name] for name in drafts]
        rows = [
            (slot, depth, token)
            for slot, tokens in zip(requests, drafts.values(), strict=True)
            for depth, token in enumerate([0, *tokens])
        ]
        slots, depths, inputs = torch.tensor(rows, device=DEVICE).T.contiguous()
        self.logits = torch.zeros(len(rows), VOCAB, dtype=torch.float16, device=DEVICE)
        batch = slots, torch.tensor(requests, device=DEVICE), np.array(requests)
        batch += depths, inputs.int(), depths.int(), np.full(len(requests), 64)
        stock = Sampler.apply_sampling_params
        return banned(ban_without_a_copy(stock, self.sampler, self.logits, *batch))


def test_v1_agrees_with_vllms_blocker_while_the_batch_churns():
    from vllm.model_executor.models.deepseek_ocr import NGramPerReqLogitsProcessor

    config, loaded = load_v1()
    ours = loaded.non_argmax_invariant[-1]  # Greedy requests skip the other kind.
    theirs = NGramPerReqLogitsProcessor(config, DEVICE, False)
    rng, outputs, bans = random.Random(0), [], 0

    def new(row):
        size = rng.choice([None, 2, 3, 4])
        rule = params(size, rng.choice([None, 4, 12]), rng.choice([None, [1], [0, 2]]))
        outputs[row : row + 1] = [[]]
        return row, rule, [0, 1, 2] * 3, outputs[row]

    for _ in range(600):
        removed, added, moved = [], [], []
        event, row = rng.random(), rng.randrange(max(1, len(outputs)))
        if not outputs or (event < 0.05 and len(outputs) < SLOTS):
            added.append(new(len(outputs)))
        elif event < 0.08:
            added.append(new(row))
        elif event < 0.11 and len(outputs) > 1:
            removed.append(row)
            if row < len(outputs) - 1:
                moved.append((len(outputs) - 1, row, v1.MoveDirectionality.UNIDIRECTIONAL))
            outputs[row] = outputs[-1]
            outputs.pop()
        elif event < 0.2 and row > 0:
            moved.append((0, row, v1.MoveDirectionality.SWAP))
            outputs[0], outputs[row] = outputs[row], outputs[0]
        changed = removed or added or moved
        update = v1.BatchUpdate(len(outputs), removed, added, moved) if changed else None

        logits = torch.randn(len(outputs), VOCAB, device=DEVICE)
        ours.update_state(update)
        theirs.update_state(update)
        result = ours.apply(logits.clone())
        assert torch.equal(result, theirs.apply(logits))
        bans += int(result.isinf().sum())
        for output in outputs:
            output.append(rng.randrange(3))
    assert bans > 200


def test_v2_follows_slots_and_drafts():
    runner = V2Runner()
    runner.add("a", [1, 2, 9], [1, 2, 3], params(3, 20))
    runner.add("b", [5], [5, 5, 5], params())
    assert runner.step(b=[5], a=[1, 2, 3]) == [[], [], [], [], [3], [1]]
    assert runner.step(b=[]) == [[]]


@pytest.mark.parametrize("other", [None, "logprobs", "a penalty"])
def test_v2_changes_the_models_logits_only_if_nothing_else_reads_them(other):
    runner = V2Runner()
    runner.add("a", [7, 8], [7, 4, 7], params(2, 20))
    runner.sampler.needs_logits_processing |= other == "a penalty"
    runner.sampler.get_logprobs_dims.return_value = (0, 0) if other == "logprobs" else None
    assert runner.step(a=[]) == [[4]]
    assert banned(runner.logits) == [[] if other else [4]]


def test_v2_counts_what_a_request_wrote_before_it_was_preempted():
    runner = V2Runner()
    runner.add("resumed", [7, 8], [7, 4, 7], params(2, 20))
    assert runner.step(resumed=[]) == [[4]]


def test_v2_slots_keep_nothing_of_their_last_request():
    runner = V2Runner()
    runner.add("other", [0], [], params(2, 20))  # Keeps the kernel running.
    for rule, expected in [
        (params(2, 20, [6]), []),
        (params(2, 20), [6]),
        (params(), []),
        (params(2, 20), [6]),
        (params(0), []),
    ]:
        runner.add("tenant", [0], [6, 6], rule)
        assert runner.step(tenant=[], other=[]) == [expected, []]
        runner.states.remove_request("tenant")


def test_both_frontends_validate_requests():
    for validate in (
        v2.build_custom_logits_processors_params_validator([blocker.PROCESSOR]),
        lambda rule: v1.validate_logits_processors_parameters([blocker.PROCESSOR], rule),
    ):
        validate(params(30, 90, [1]))
        with pytest.raises(VLLMValidationError, match="window_size"):
            validate(params(30, 29))


def test_the_report_needs_the_processor_in_the_sampler():
    implementation = "triton" if DEVICE.type == "cuda" else "torch"
    config, loaded = load_v1()
    runner = SimpleNamespace(input_batch=SimpleNamespace(logitsprocs=loaded))
    worker = SimpleNamespace(vllm_config=config, model_runner=runner)
    assert NgramBlocking().report(worker, {}) == {"runner": "v1", "implementation": implementation}

    second = V2Runner()
    sampler = SimpleNamespace(logits_processors=[second.processor])
    runner = SimpleNamespace(is_last_pp_rank=True, sampler=sampler)
    worker = SimpleNamespace(vllm_config=second.config, model_runner=runner)
    assert NgramBlocking().report(worker, {}) == {"runner": "v2", "implementation": implementation}
    sampler.logits_processors.clear()
    with pytest.raises(RuntimeError, match="not among the sampler's logits processors"):
        NgramBlocking().report(worker, {})
