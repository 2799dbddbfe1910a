"""Drafts that use sparse attention: full graphs and our kernel, against vLLM's eager loop."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks.tiny_deepseek import served
from tests.mtp import checkpoints, draft_probe
from tests.serving import serve
from tests.shapes import gpu_flags

pytestmark = [pytest.mark.gpu, pytest.mark.full]

ANSWER = 12
# Sent a batch at a time; three requests leave a padding row. A position tells its request. The
# indexer keeps 2,048 tokens, and in a short context the draft's own rows weigh most.
BATCHES = [[6000], [2040], [2100, 2550, 3000], [2200, 2300], [20, 58, 120], [40], [80]]
# bfloat16 rounds differently in another batch size.
MAX_ERROR = 0.04


@pytest.mark.parametrize("shape", ["glm-5", "deepseek-v3.2"])
def test_drafts_under_full_graphs_equal_the_eager_ones(shape, tmp_path):
    model = checkpoints.random_sparse(shape, tmp_path / "model")
    modes = {
        "graphs": gpu_flags(batch=4, rows_per_request=4, cache_gb=0.3),
        "eager": [*gpu_flags(batch=4, cache_gb=0.3, graphs=False), "--kernels", "off"],
    }
    rng = random.Random(0)
    batches = [[rng.choices(range(300, 4096), k=n) for n in lengths] for lengths in BATCHES]
    answers, servers = {}, {}
    with ExitStack() as stack:
        for mode, flags in modes.items():
            env, log = draft_probe.environment(tmp_path / mode), tmp_path / f"{mode}.log"
            started = serve(model, *flags, "--max-model-len", "8192", env=env, wait=False, log=log)
            servers[mode] = stack.enter_context(started)
        for mode, server in servers.items():
            server.wait_ready()
            answers[mode] = [a for batch in batches for a in served.greedy(server, batch, ANSWER)]
        assert "step_advance" in servers["graphs"].log()
        compare(shape, *(draft_probe.read(tmp_path / mode) for mode in modes), answers)


def compare(shape, ours, theirs, answers):
    # Rounds can be compared for as long as the two targets wrote the same text.
    lengths = [length for batch in BATCHES for length in batch]
    shared = [
        length + index
        for length, one, other in zip(lengths, *answers.values(), strict=True)
        for index in range(ANSWER - 1)
        if one[: index + 1] == other[: index + 1] and length + index in ours.keys() & theirs.keys()
    ]
    errors, ties = [], []
    for at in shared:
        (tokens, logits, _), (wanted, reference, _) = ours[at], theirs[at]
        for step in range(3):
            assert logits[step, tokens[step]] == logits[step].max()
            spread = reference[step].std()
            errors.append((logits[step] - reference[step]).std() / spread)
            if tokens[step] != wanted[step]:
                ties.append((reference[step].max() - reference[step, tokens[step]]) / spread)
                break
    in_graphs = [at for at in shared if at > 2048 and ours[at][2] == 2]
    print(
        f"{shape}: {len(shared)} rounds, {len(in_graphs)} wholly in graphs beyond 2,048 tokens; "
        f"{len(errors) - len(ties)} of {len(errors)} draft tokens equal, the rest within "
        f"{max(ties, default=0):.3f} deviations; logits differ by {np.median(errors):.4f}, "
        f"at most {max(errors):.4f}"
    )
    assert len(in_graphs) >= 30
    assert not any(graphs for _, _, graphs in theirs.values())
    assert max(errors) < MAX_ERROR
    assert max(ties, default=0) < 2 * MAX_ERROR
