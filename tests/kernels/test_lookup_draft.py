import random

import numpy as np
import pytest
import torch

from galley.kernels import lookup_draft as op
from galley.kernels.lookup_draft import kernel, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STALE = 999_999  # what a slot's former request left behind
TEXT = list(range(100, 400))


def sources(requests, device=DEVICE):
    """Sources of (tokens, reference) requests."""

    def table(rows):
        width = max(map(len, rows)) + 40
        return [[*row, *[STALE] * (width - len(row))] for row in rows], [len(row) for row in rows]

    tokens, references = zip(*requests, strict=True)
    fields = (*table(tokens), *table(references), [[0] * op.STATE_WIDTH] * len(requests))
    return op.Sources(*(torch.tensor(x, dtype=torch.int32, device=device) for x in fields))


def operands(slots, sampled, k, device=DEVICE):
    def filled(*shape, dtype=torch.int32):
        return torch.full(shape, 77, dtype=dtype, device=device)

    rows = len(slots)
    out = op.Drafts(
        filled(rows, k, dtype=torch.int64), filled(rows, k), filled(rows, k), filled(rows)
    )
    sampled = torch.tensor(sampled, dtype=torch.int32, device=device)
    return torch.tensor(slots, device=device), sampled, out


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def steps(output, text, k=15, prompt=(1,)):
    """How many steps it takes to write `output`."""
    tokens, text = np.array([*prompt, *output], np.int32), np.array(text, np.int32)
    state, end, count = np.zeros(op.STATE_WIDTH, np.int32), len(prompt) + 1, 1
    while end < len(tokens):
        for token in reference.draft_one(tokens[:end], text, state, k).tokens:
            if end == len(tokens) or token != tokens[end]:
                break
            end += 1
        end, count = end + 1, count + 1
    return count


def random_request(rng, sizes):
    """A reference, and an output that follows it with slips, jumps and loops."""
    vocabulary = rng.choice([2, 12, 300])
    text = [rng.randrange(vocabulary) for _ in range(rng.choice(sizes))]
    output = [rng.randrange(vocabulary) for _ in range(rng.choice(sizes))]
    start, place = len(output) + 1, rng.choice([0, len(text) // 2, max(len(text) - 30, 0)])
    while len(output) < start + 400:
        output += text[place : (place := place + rng.randint(1, 40))]
        output += [rng.randrange(vocabulary) for _ in range(rng.randint(1, 3))] * rng.choice([1, 9])
        place = max(place + rng.choice([0, 1, 2, -50, 200]), 0)
    return output, text, start


def compare(requests, k, floor, rounds, launch=kernel.draft):
    """Decode with both forms side by side. Slots are not in row order, and two rows are idle."""
    pairs = [(output, text) for output, text, _ in requests]
    slots, sampled = [*reversed(range(len(pairs))), -1, 0], [*[1] * len(pairs), 1, 0]
    ours, theirs = sources(pairs), sources(pairs, "cpu")
    got, expected = operands(slots, sampled, k), operands(slots, sampled, k, "cpu")
    ends, origins = [start for *_, start in requests], set()
    for _ in range(rounds):
        for each in (ours, theirs):
            each.ends.copy_(torch.tensor(ends))
        launch(ours, *got, floor)
        reference.draft(theirs, *expected, floor)
        assert lists(got[2]) == lists(expected[2])
        assert ours.states.tolist() == theirs.states.tolist()
        origins.update(expected[2].origins.flatten().tolist())
        for slot, draft in zip(slots[:-2], expected[2].tokens.tolist(), strict=False):
            right = [a == b for a, b in zip(draft, pairs[slot][0][ends[slot] :], strict=False)]
            ends[slot] += [*right, False].index(False) + 1
    assert origins == {op.NONE, op.REFERENCE, op.OWN}


@pytest.mark.parametrize(
    ("seed", "k", "floor"), [(0, 3, 0), pytest.param(1, 9, 100, marks=pytest.mark.full)]
)
def test_the_kernel_gives_the_drafts_of_the_reference(seed, k, floor):
    rng = random.Random(seed)
    requests = [random_request(rng, sizes) for sizes in ([0], [60], [9000])]
    compare(requests, k, floor, rounds=3)


@pytest.mark.parametrize(("draft", "device"), [(reference.draft, "cpu"), (kernel.draft, DEVICE)])
def test_worked_examples(draft, device):
    requests = [
        (TEXT[:20], TEXT),
        ([7, 8, 9] * 9, []),  # a loop runs on through the draft itself
        (TEXT[:20], TEXT[:22]),
        ([], []),
    ]
    slots, sampled, out = operands([0, 1, 2, 3, -1, 0], [1, 3, 1, 1, 1, 0], 5, device)
    draft(sources(requests, device), slots, sampled, out, op.CERTAIN // 8)
    assert out.tokens.tolist() == [
        TEXT[20:25],
        [7, 8, 9, 7, 8],
        [120, 121, 0, 0, 0],
        *[[0] * 5] * 3,
    ]
    assert out.counts.tolist() == [5, 5, 2, 0, 0, 0]
    assert out.origins[:, 0].tolist() == [op.REFERENCE, op.OWN, op.REFERENCE, *[op.NONE] * 3]
    assert (out.chances[:, 1:] <= out.chances[:, :-1]).all()
    assert ((out.chances > 0) == (out.origins != op.NONE)).all()


def test_a_slot_never_drafts_what_its_former_request_left():
    held = sources([(TEXT, TEXT)] * 2)
    held.ends[:] = 20
    held.lengths[:] = torch.tensor([0, 21])
    slots, sampled, out = operands([0, 1], [1, 1], 4)
    kernel.draft(held, slots, sampled, out)
    assert out.tokens.max(dim=1).values.le(torch.tensor([119, 120], device=DEVICE)).all()
    assert out.tokens[1, 0] == 120


@pytest.mark.parametrize(
    ("output", "extra"),
    [
        pytest.param(TEXT, 0, id="unchanged"),
        pytest.param([*TEXT[:90], 5, *TEXT[91:]], 1, id="a wrong token"),
        pytest.param([*TEXT[:90], 5, 6, 7, *TEXT[90:]], 5, id="markup"),
        pytest.param([*TEXT[:90], 5, *TEXT[93:]], 4, id="a hyphen"),
        pytest.param([*TEXT[:50], *TEXT[200:], *TEXT[50:200]], 6, id="reading order"),
    ],
)
def test_the_place_is_found_again(output, extra):
    assert steps(output, TEXT) <= 2 + len(TEXT) // 16 + extra


def test_the_cursor_tells_repeated_passages_apart():
    text = [token for row in range(20) for token in (*TEXT[:40], 1000 + row)]
    assert steps(text, text) <= 3 + len(text) // 16


def test_a_jump_out_of_the_window_is_found():
    text = list(range(100, 30_100))
    output = [*text[:200], *text[25_000:25_400]]
    assert steps(output, text) <= len(output) // 16 + 60


def test_a_scrambled_reference_gives_no_likely_draft():
    rng = random.Random(0)
    text, state = (
        np.array(rng.sample(TEXT, len(TEXT)), np.int32),
        np.zeros(op.STATE_WIDTH, np.int32),
    )
    output = np.array(TEXT, np.int32)
    drafts = [reference.draft_one(output[:n], text, state, 15, op.CERTAIN // 2) for n in range(300)]
    assert sum(len(draft.tokens) for draft in drafts) < 30


def test_wrong_operands_are_refused():
    held = sources([([1], [1])])
    slots, sampled, out = operands([0], [1], 4)
    with pytest.raises(TypeError, match="int64"):
        kernel.draft(held, slots, sampled.long(), out)
    with pytest.raises(ValueError, match="at most 31"):
        kernel.draft(held, *operands([0], [1], 32))
    with pytest.raises(ValueError, match="contiguous"):
        kernel.draft(held, slots, sampled, out._replace(tokens=out.tokens[:, ::2]))
    with pytest.raises(ValueError, match="at most 31"):
        reference.draft(sources([([1], [1])], "cpu"), *operands([0], [1], 32, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "floor"), [(1, 0), (15, 0), (15, 100), (op.MAX_DRAFT, 20)])
def test_full_size_batches_give_the_drafts_of_the_reference(k, floor):
    rng = random.Random(k)
    requests = [random_request(rng, [0, 1, 50, 1500, 4096, 9000]) for _ in range(256)]
    compare(requests, k, floor, rounds=8)


@pytest.mark.gpu
def test_a_captured_launch_reads_new_tokens_and_keeps_its_state():
    graphs = []

    def replay(held, *rest):
        if not graphs:
            kernel.draft(held, *rest)
            held.states.zero_()
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0]):  # Capture fails on any host sync.
                kernel.draft(held, *rest)
        graphs[0].replay()

    rng = random.Random(0)
    compare([random_request(rng, [0, 300, 9000]) for _ in range(16)], 15, 50, 12, replay)
