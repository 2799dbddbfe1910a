"""The choice of a draft's length, and the CUDA graphs that must exist for it."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config.compilation import CUDAGraphMode
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram

from galley.kernels.lookup_draft import OWN, REFERENCE
from galley.server.engine.features.drafts import costs, graphs, lengths, references, v1, v2
from galley.server.engine.features.drafts.steps import Proposal, StepLedger
from support import shapes


def costs_of(**text):
    model = mock.Mock(hf_text_config=SimpleNamespace(**text), quantization=None)
    model.is_moe = "n_routed_experts" in text
    model.get_num_experts.return_value = text.get("n_routed_experts")
    model.get_hidden_size.return_value = text["hidden_size"]
    model.get_vocab_size.return_value = text["vocab_size"]
    model.get_total_num_hidden_layers.return_value = text["num_hidden_layers"]
    model.get_total_num_kv_heads.return_value = text["num_key_value_heads"]
    model.get_head_size.return_value = 128
    config = mock.Mock(model_config=model, **{"parallel_config.tensor_parallel_size": 1})
    return costs.on_gpu(config)


OCR = costs_of(**shapes.SHAPES["deepseek-ocr"]["language_config"])
LARGER = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DENSE_8B = costs_of(**shapes.SHAPES["llama-1b"] | LARGER)


def choose(hit_rate, requests, model=OCR, widest=2048):
    return lengths.choose(np.full(requests, hit_rate), model, widest)


def test_the_length_falls_with_load_and_with_acceptance():
    assert [choose(0.75, requests) for requests in (1, 8, 256, 1024, 4096)] == [15, 15, 7, 1, 0]
    assert [choose(rate, 256) for rate in (0.95, 0.5, 0.2, 0.1)] == [7, 3, 1, 0]
    assert choose(0.1, 1) == choose(0.9, 0) == 0
    assert choose(0.99, 4, widest=16) == 3


def test_a_dense_model_pays_more_for_a_token_and_drafts_less():
    assert (OCR.token, DENSE_8B.token) == pytest.approx((2.9, 30), rel=0.1)
    assert [choose(rate, 256, DENSE_8B) for rate in (0.75, 0.3)] == [3, 0]


def ledger_of(*names, counted=False):
    ledger = StepLedger(longest=15, with_mtp=False)
    for name in names:
        params = references.attach(SamplingParams(), bytes(8), counted=counted)
        ledger.add_request(mock.Mock(), None, mock.Mock(request_id=name, sampling_params=params))
    return ledger


def step(ledger, draft, written, *, verified=True, name="a", ends=False):
    """One request's outputs from a step, after one that drafted `draft`."""
    origins = np.array([[REFERENCE, REFERENCE, OWN][: len(draft)]], np.int32)
    proposal = Proposal([name], np.array([draft]), origins)
    output = SimpleNamespace(req_ids=[name], sampled_token_ids=[written], galley_proposal=proposal)
    scheduled = SimpleNamespace(scheduled_spec_decode_tokens={name: [-1] * len(draft) * verified})

    def stock(*_):
        if ends:
            ledger.forget(name)
        return {0: EngineCoreOutputs(outputs=[EngineCoreOutput(name, written)])}

    return ledger.update_from_output(stock, None, scheduled, output)[0].outputs


def test_drafting_stops_on_a_wrong_reference_and_resumes_when_its_guesses_come_true():
    ledger = ledger_of("a")
    assert step(ledger, [1, 2, 3], [1, 9])[-1].new_token_ids == [2, 1, 1, 0]
    for _ in range(10):
        step(ledger, [1, 2, 3], [9])
    assert choose(*ledger.tracks.hit_rates(["a"]), 1) == 0
    for _ in range(2):
        assert len(step(ledger, [1], [1], verified=False)) == 1
    assert choose(*ledger.tracks.hit_rates(["a"]), 1) == 15


def test_counts_go_out_where_a_reply_may_end_and_a_row_starts_afresh():
    ledger = ledger_of("a", "b", "c", counted=True)
    sent = [step(ledger, [1, 2, 3], [1, 2, 3, 4], ends=n == 9)[0] for n in range(10)]
    counts = {
        n: each.spec_decode_metrics for n, each in enumerate(sent) if each.spec_decode_metrics
    }
    assert {n: (c.histogram[2], c.num_draft_tokens) for n, c in counts.items()} == {
        7: (8, 16),  # at 32 tokens
        9: (10, 20),
    }
    ledger.tracks.add("d", has_reference=False)
    assert len(set(ledger.tracks.rows.values())) == 3
    assert not ledger.tracks.table["kept"][ledger.tracks.find("bcd")].any()
    assert len(step(ledger, [1, 2, 3], [1, 2])) == 1  # a step that was under way as it ended


def test_on_a_cpu_a_reference_that_keeps_misleading_is_trusted_less():
    """Its match is always long, and its next token always wrong."""
    sure = v1.Draft([7] * 8, [900] * 8, [REFERENCE] * 8)

    def draft_one(tokens, reference, state, length, floor):
        return sure if floor <= 900 else v1.Draft([], [], [])

    reader = v1.Reader(np.zeros(0, np.int32))
    with mock.patch.object(v1, "draft_one", draft_one):
        wasted = sum(len(reader.draft([1] * n, 8, 0.12).tokens) for n in range(1, 500))
    assert 8 <= wasted < 0.25 * 500


@pytest.mark.parametrize(
    ("chances", "sent"), [([0.12], [0]), ([0.5], [1]), ([0.12, 0.9], [1, 1])], ids=str
)
def test_on_a_cpu_a_step_has_drafts_only_if_together_they_pay_for_verifying(chances, sent):
    names, ledger = list("ab"[: len(chances)]), v1.RequestLedger(longest=15, with_mtp=False)
    params = references.attach(SamplingParams(), bytes(8), counted=False)
    scheduler = mock.Mock(**{"vllm_config.model_config.get_vocab_size.return_value": 99})
    state = {"all_token_ids": [1], "max_tokens": 9, "num_output_tokens": 0}
    scheduler.requests = {
        name: mock.Mock(request_id=name, sampling_params=params, is_prefill_chunk=False, **state)
        for name in names
    }
    for request in scheduler.requests.values():
        ledger.add_request(mock.Mock(), scheduler, request)
    ledger.tracks.table["hits"] = 0
    guesses = [v1.Draft([7], [int(chance * v1.CERTAIN)], [OWN]) for chance in chances]
    stock, given = mock.Mock(), v1.DraftTokenIds(names, [[] for _ in names])
    with mock.patch.object(v1, "draft_one", side_effect=guesses):
        ledger.update_draft_token_ids(stock, scheduler, given)
    assert list(map(len, stock.call_args.args[1].draft_token_ids)) == sent


@pytest.mark.parametrize(("max_requests", "widest"), [(1, 32), (6, 8), (300, 2048), (1024, 2048)])
def test_every_step_that_can_be_chosen_replays_a_full_graph(max_requests, widest):
    sizes = [n for n in (1, 2, 4, *range(8, 512, 8), *range(512, 2049, 128)) if n <= widest]
    config = mock.MagicMock(speculative_config=None)
    config.scheduler_config = SimpleNamespace(
        max_num_seqs=max_requests, max_num_batched_tokens=8192
    )
    config.compilation_config.cudagraph_capture_sizes = sizes
    config.compilation_config.max_cudagraph_capture_size = widest
    stock = ModelCudaGraphManager._init_candidates
    with (
        mock.patch.multiple(
            cudagraph_utils, get_pp_group=mock.DEFAULT, current_platform=mock.DEFAULT
        ),
        mock.patch.object(ModelCudaGraphManager, "_init_candidates", stock),
    ):
        graphs.install()
        manager = ModelCudaGraphManager(config, "cpu", CUDAGraphMode.FULL_AND_PIECEWISE, 16)
    manager._graphs_captured = True
    captured = manager._capture_descs[CUDAGraphMode.FULL]
    assert len(set(captured)) == len(captured)
    assert captured[0].num_tokens == max(graph.num_tokens for graph in captured)
    for requests in range(1, max_requests + 1):
        for each in (k + 1 for k in lengths.LENGTHS if requests * (k + 1) <= widest):
            graph = manager.dispatch(requests, requests * each, each, 0, each)
            assert graph in captured
            assert graph.uniform_token_count == each
            assert requests <= graph.num_reqs <= min(2 * requests, max_requests)
    assert manager.dispatch(1, 5, None, 0).cg_mode == CUDAGraphMode.PIECEWISE


def test_the_v2_worker_drafts_by_slot_and_tells_the_scheduler():
    tokens = torch.tensor([[5, 6, 7, 0], [5, 6, 7, 0]], dtype=torch.int32)
    states = mock.Mock(max_num_reqs=2, vocab_size=11, req_id_to_index={"a": 1, "b": 0})
    states.all_token_ids.gpu, states.total_len.gpu = tokens, torch.tensor([3, 3], dtype=torch.int32)
    config = mock.Mock(num_speculative_tokens=15, **{"model_config.max_model_len": 64})
    config.scheduler_config.max_num_seqs = 2
    config.speculative_config.configure_mock(
        num_speculative_tokens=15, prompt_lookup_min=5, prompt_lookup_max=5
    )
    with mock.patch.object(ngram, "HAS_TRITON", True):
        speculator = v2.Speculator(config, v2.Lookup(config, torch.device("cpu"), states))
    lookup, batch = speculator.lookup, mock.Mock(num_reqs=2, req_ids=["a", "b"])
    batch.idx_mapping = torch.tensor([1, 0])

    def propose(reference):
        params = references.attach(SamplingParams(), np.int32(reference).tobytes(), counted=False)
        references.receive(params)
        lookup.admit("a", params)
        sampled = torch.ones(2, dtype=torch.int32)
        return speculator.propose(batch, *[None] * 4, sampled, num_speculative_tokens=3)[:, :3]

    assert propose([5, 6, 7, 8, 9, 99])[0].tolist() == [8, 9, 10]  # within the vocabulary
    assert lookup.proposal.tokens[0, 0] == 8
    assert (lookup.proposal.origins == REFERENCE).tolist() == [[True] * 3, [False] * 3]
    assert 8 not in propose([])
