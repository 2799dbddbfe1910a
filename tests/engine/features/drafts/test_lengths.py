"""The choice of a draft's length, and the CUDA graphs that must exist for it."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from galley.kernels.lookup_draft import OWN, REFERENCE
from galley.server.engine.features.drafts import graphs, lengths, v1
from galley.server.engine.features.drafts.ledger import Track
from galley.server.engine.features.drafts.steps import Proposal, StepLedger


def choose(hit_rate, requests, widest=lengths.WIDEST_STEP):
    return lengths.choose([hit_rate] * requests, lengths.GPU, widest)


def test_the_length_falls_with_load_and_with_acceptance():
    assert [choose(0.75, requests) for requests in (1, 32, 256, 1024, 4096)] == [15, 7, 3, 1, 0]
    assert [choose(rate, 256) for rate in (0.95, 0.7, 0.4, 0.2, 0.0)] == [7, 3, 1, 0, 0]
    assert choose(0.1, 1) == choose(0.9, 0) == 0
    assert choose(0.99, 4, widest=16) == 3


def step(ledger, draft, written, *, verified):
    """One step of the request "a", after one that drafted `draft`."""
    origins = np.array([[REFERENCE, REFERENCE, OWN][: len(draft)]], np.int32)
    proposal = Proposal(["a"], np.array([draft]), origins)
    output = SimpleNamespace(req_ids=["a"], sampled_token_ids=[written], galley_proposal=proposal)
    return ledger.settle({"a": [-1] * len(draft)} if verified else {}, output)


def test_drafting_stops_on_a_wrong_reference_and_resumes_when_its_guesses_come_true():
    ledger = StepLedger(with_mtp=False)
    ledger.tracks["a"] = Track(hits=1.5)
    drafted, accepted = step(ledger, [1, 2, 3], [1, 9], verified=True)
    assert (list(drafted), list(accepted)) == ([REFERENCE, REFERENCE, OWN], [REFERENCE])
    for _ in range(8):
        step(ledger, [1, 2, 3], [9], verified=True)
    assert choose(*ledger.hit_rates(["a"]), 1) == 0
    for _ in range(2):
        assert step(ledger, [1], [1], verified=False) == (b"", b"")
    assert choose(*ledger.hit_rates(["a"]), 1) == 15


def test_on_a_cpu_a_reference_that_keeps_misleading_is_trusted_less():
    """Its match is always long, and its next token always wrong."""
    sure = v1.Draft([7] * 8, [900] * 8, [REFERENCE] * 8)

    def draft_one(tokens, reference, state, length, floor):
        return sure if floor <= 900 else v1.Draft([], [], [])

    reader = v1.Reader(np.zeros(0, np.int32))
    with mock.patch.object(v1, "draft_one", draft_one):
        wasted = sum(len(reader.draft([1] * n, 8, 0.12).tokens) for n in range(1, 500))
    assert 8 <= wasted < 0.25 * 500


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
