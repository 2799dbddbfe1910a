import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from galley.kernels.anchored_attention import kernel, reference
from galley.kernels.anchored_attention.batch import Batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGE = 16
# Relative error of each output row. The interpreter cannot multiply bfloat16.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}

# Sequences are (prompt, length, queries).
DECODE = [(32, 300, 1), (37, 150, 1), (5, 6, 1), (1, 1, 1)]
PREFILL = [(150, 150, 150), (200, 140, 10), (3, 3, 3)]
# Recomputation after a preemption: all at once, across the anchor, across the window, far on.
REPLAY = [(20, 170, 170), (70, 100, 40), (32, 60, 20), (37, 400, 70)]
MIXED = [(32, 200, 1), (0, 0, 0), (70, 160, 90), (9, 90, 1), (40, 2, 2), (0, 0, 0)]


class Case:
    """Sequences paged into a shuffled cache. Every slot that no query may see holds NaN."""

    def __init__(self, seqs, window, heads=(4, 2, 32), dtype=torch.float16, page=PAGE, spare=0):
        q_heads, kv_heads, head = heads
        rng = torch.Generator().manual_seed(0)
        counts = [math.ceil(length / page) for _, length, _ in seqs]
        free = (torch.randperm(sum(counts), generator=rng) + 1).split(counts)
        cache = torch.full((sum(counts) + 1, page, kv_heads, 2 * head), math.nan, dtype=dtype)
        table = torch.zeros(len(seqs), max(counts) + 1, dtype=torch.int32)
        starts = [0, *itertools.accumulate(queries for _, _, queries in seqs)]
        # As in a model, the queries are a slice of a wider projection.
        wide = torch.randn(starts[-1] + spare, q_heads + 2, head, generator=rng).to(dtype)
        self.query = wide.to(DEVICE)[:, :q_heads]
        self.scale = 2 / math.sqrt(head)
        self.expected = torch.empty(starts[-1], q_heads, head, dtype=torch.float64, device=DEVICE)
        for seq, (prompt, length, queries) in enumerate(seqs):
            kv = torch.randn(length, kv_heads, 2 * head, generator=rng).to(dtype)
            k, q = torch.arange(length), torch.arange(length - queries, length)[:, None]
            mask = (k <= q) & ((k < prompt) | (q - k < window))
            rows = slice(starts[seq], starts[seq + 1])
            self.expected[rows] = self._dense(self.query[rows], kv.to(DEVICE), mask.to(DEVICE))
            seen = k[mask.any(0)]
            table[seq, seen // page] = free[seq][seen // page].int()
            cache[table[seq, seen // page], seen % page] = kv[seen]
        self.cache = cache.to(DEVICE)
        self.batch = Batch(
            query_starts=self._ints(starts),
            seq_lens=self._ints([length for _, length, _ in seqs]),
            anchors=self._ints([prompt for prompt, _, _ in seqs]),
            block_table=table.to(DEVICE),
            window=window,
            max_query_len=max(queries for _, _, queries in seqs),
        )
        self.workspace = kernel.Workspace(q_heads // kv_heads, head, DEVICE)
        self.out = torch.full(self.query.shape, math.nan, dtype=dtype, device=DEVICE)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    def _dense(self, query, kv, mask):
        k, v = kv.double().repeat_interleave(query.shape[1] // kv.shape[1], 1).chunk(2, -1)
        scores = torch.einsum("qhd,khd->hqk", query.double(), k) * self.scale
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -math.inf).softmax(-1), v)

    def arguments(self):
        return [self.query, *self.cache.chunk(2, -1), self.out, self.batch, self.scale]

    def run(self):
        kernel.anchored_attention(*self.arguments(), self.workspace)
        return self

    def check(self):
        real = len(self.expected)
        error = (self.out[:real] - self.expected).norm(dim=-1) / self.expected.norm(dim=-1)
        assert (error < TOLERANCE[self.out.dtype]).all(), error.max()
        assert self.out[real:].isnan().all()
        assert not self.workspace.arrived.any()


def test_the_window_counts_the_query_itself():
    seen = reference.visible(torch.tensor([1, 4, 6]), torch.arange(7), anchor=3, window=2)
    assert seen.int().tolist() == [
        [1, 1, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 0, 0],
        [1, 1, 1, 0, 0, 1, 1],
    ]


@pytest.mark.parametrize("window", [1, PAGE - 1, PAGE, PAGE + 1, 2**40])
def test_reference_matches_dense_attention(window):
    case = Case(DECODE + PREFILL + REPLAY + MIXED, window, dtype=torch.float32, spare=2)
    reference.anchored_attention(*case.arguments())
    case.check()


@pytest.mark.parametrize("window", [1, PAGE - 1, PAGE, PAGE + 1, 2**40])
@pytest.mark.parametrize("seqs", [DECODE, REPLAY], ids=["decode", "replay"])
def test_kernel_matches_dense_attention(seqs, window):
    Case(seqs, window).run().check()


def test_prefill_in_chunks():
    Case(PREFILL, 8).run().check()


@pytest.mark.parametrize("heads", [(2, 2, 64), (9, 3, 64), (6, 1, 80), (20, 1, 32), (2, 1, 256)])
def test_mixed_batch_with_padding(heads):
    Case(MIXED, 24, heads, spare=3).run().check()


@pytest.mark.parametrize("heads", [(3, 1, 80), (32, 1, 128)])
def test_splits_merge_and_leave_the_workspace_ready(heads):
    case = Case([(500, 2000, 1)], 200, heads)
    for _ in range(2):
        case.out.fill_(math.nan)
        case.run().check()


@pytest.mark.parametrize("page", [48, 128])
def test_head_major_cache_with_other_block_sizes(page):
    case = Case(MIXED, 24, page=page)
    case.cache = case.cache.transpose(1, 2).contiguous().transpose(1, 2)
    case.run().check()


def test_table_entries_in_the_gap_are_not_followed():
    case = Case([(32, 300, 1), (37, 400, 70)], 20)
    table = case.batch.block_table
    table[table == 0] = 2**31 - 1  # following one is a fault
    case.run().check()


@st.composite
def sequences(draw):
    length = draw(st.integers(1, 200))
    return draw(st.integers(1, 220)), length, draw(st.just(1) | st.integers(1, length))


@settings(max_examples=15)
@given(st.lists(sequences(), min_size=1, max_size=3), st.integers(1, 100))
def test_any_batch(seqs, window):
    Case(seqs, window).run().check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "positive integer"),
        ({"window": True}, "positive integer"),
        ({"window": None}, "positive integer"),
        ({"anchors": None}, "anchors must have 4 rows"),
        ({"anchors": torch.zeros(3, dtype=torch.int32)}, "anchors must have 4 rows"),
        ({"anchors": torch.zeros(4, dtype=torch.int64)}, "anchors must be int32"),
    ],
)
def test_a_batch_needs_its_anchors_and_window(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(Case(DECODE, 8).batch, **change)


def test_unsupported_arguments_are_refused():
    with pytest.raises(ValueError, match="float16"):
        Case(DECODE, 8, dtype=torch.float32).run()
    with pytest.raises(ValueError, match="up to 256"):
        Case(DECODE, 8, heads=(1, 1, 512)).run()
    case = Case(DECODE, 8)
    case.workspace = kernel.Workspace(1, 32, DEVICE)
    with pytest.raises(ValueError, match="workspace"):
        case.run()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8, 128), (10, 10, 128), (9, 3, 64)])
def test_bfloat16_at_serving_sizes(heads):
    long = [(1024, 9000, 1), (1000, 3000, 2048), (1500, 1500, 1500)]
    Case(long + MIXED, 128, heads, torch.bfloat16).run().check()
    Case([(1024, 9000, 1)], 1024, heads, torch.bfloat16).run().check()


@pytest.mark.gpu
def test_one_graph_serves_other_lengths_and_gives_the_same_bits_each_time():
    heads = (32, 8, 128)
    case = Case([(1024, 4000, 1), (70, 900, 1), (5, 6, 1), (0, 0, 0)], 128, heads, spare=1)
    lengths = [case.batch.query_starts, case.batch.seq_lens, case.batch.anchors]
    real = [tensor.clone() for tensor in lengths]
    case.run()
    for tensor in lengths:
        tensor.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        case.run()
    for tensor, values in zip(lengths, real, strict=True):
        tensor.copy_(values)
    first = case.out[:3].clone()
    for _ in range(500):
        # A merge that ran ahead of a split would pick these up.
        for tensor in (case.out, case.workspace.parts, case.workspace.lse):
            tensor.fill_(math.nan)
        graph.replay()
        assert torch.equal(case.out[:3], first)
    case.check()


@pytest.mark.gpu
def test_blocks_past_two_billion_elements():
    case = Case(MIXED, 24)
    skipped = 2**31 // case.cache[0].numel()
    cache = case.cache.new_empty(skipped + len(case.cache), *case.cache.shape[1:])
    cache[skipped:] = case.cache
    case.cache = cache
    case.batch.block_table.add_(skipped)
    case.run().check()


@pytest.mark.gpu
def test_vllm_masked_kernel_agrees():
    ops = pytest.importorskip("vllm.v1.attention.ops.triton_unified_attention")
    case = Case(DECODE + PREFILL + REPLAY, 17)
    batch = case.batch
    k, v = case.cache.nan_to_num().chunk(2, -1)  # it loads the gap, and 0 x NaN is NaN
    ops.unified_attention(
        q=case.query, k=k, v=v, out=case.out, cu_seqlens_q=batch.query_starts,
        max_seqlen_q=batch.max_query_len, seqused_k=batch.seq_lens, max_seqlen_k=400,
        softmax_scale=case.scale, causal=True, window_size=(-1, -1), block_table=batch.block_table,
        softcap=0, q_descale=None, k_descale=None, v_descale=None,
        rswa_prefix_lens=batch.anchors, rswa_window=batch.window,
    )  # fmt: skip
    case.check()
    case.run().check()
