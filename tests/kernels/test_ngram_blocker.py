import random

import pytest
import torch

from galley.kernels.ngram_blocker import MAX_NGRAM, MAX_WHITELIST, History, Rule, kernel, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 1500
both = pytest.mark.parametrize("block", [reference.block_ngrams, kernel.block_ngrams])


def by_definition(output, rule):
    size, length = rule.size, len(output)
    if size == 0:
        return set()
    first = max(0, length - rule.window) + size - 1
    suffix = output[length - size + 1 :]
    found = {output[j] for j in range(first, length) if output[j - size + 1 : j] == suffix}
    return found - set(rule.whitelist) - {-1}


def batch(requests):
    """A History of (rule, prompt, output, drafts) requests, in slots that are not in row order."""
    count = len(requests)
    capacity = max(len(prompt) + len(output) for _, prompt, output, _ in requests) + 1
    rules, tokens, starts, ends = [], [], [], []
    for rule, prompt, output, _ in reversed(requests):
        committed = prompt + output
        rules.append(rule.packed())
        tokens.append(committed + [1] * (capacity - len(committed)))  # a former tenant's tokens
        starts.append(len(prompt))
        ends.append(len(committed))
    slots, depths, inputs = [], [], []
    for index, (_, prompt, output, drafts) in enumerate(requests):
        slots += [count - 1 - index] * (1 + len(drafts))
        depths += range(1 + len(drafts))
        inputs += [(prompt + output)[-1], *drafts]
    fields = (rules, tokens, starts, ends, slots, depths, inputs)
    history = History(*(torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in fields))
    return history._replace(slots=history.slots.long())


def banned(block, requests, vocab=VOCAB):
    """The banned ids of each row, having checked that no other logit changed by a bit."""
    history = batch(requests)
    before = torch.randn(len(history.slots), vocab, device=DEVICE)
    after = before.clone()
    block(after, history)
    gone = after == -torch.inf
    assert torch.equal(after[~gone].view(torch.int32), before[~gone].view(torch.int32))
    return [set(row.nonzero().flatten().tolist()) for row in gone.cpu()]


def random_request(rng, windows):
    size = rng.choice([0, 2, 2, 3, 5, 30, 33, 34, MAX_NGRAM])
    window = max(size, rng.choice(windows))
    loop = [rng.randrange(6) for _ in range(rng.randint(1, 70))]
    length = rng.choice([0, 1, size, window, rng.randint(0, 2 * window)])
    # A loop with a few slips runs through the prompt, the output and the drafts alike.
    stream = [loop[i % len(loop)] for i in range(40 + length + rng.randint(0, 5))]
    for _ in range(rng.randint(0, 3)):
        stream[rng.randrange(len(stream))] = rng.randrange(VOCAB)
    rule = Rule(size, window, tuple(rng.sample(range(6), rng.randint(0, 2))))
    return rule, stream[:40], stream[40 : 40 + length], stream[40 + length :]


def expected(requests):
    return [
        by_definition(output + drafts[:depth], rule)
        for rule, _, output, drafts in requests
        for depth in range(1 + len(drafts))
    ]


@both
def test_worked_examples(block):
    cases = [
        ([1, 2, 3, 1, 2], Rule(3, 5), {3}),
        ([1, 2, 3, 1, 2], Rule(3, 5, (3,)), set()),
        ([1, 2, 3, 1, 2], Rule(3, 5, (1, 2)), {3}),  # listed tokens still count in the match
        ([1, 2, 3, 1, 2], Rule(3, 4), set()),
        ([1, 2, 3, 1, 2, 4, 1, 2], Rule(3, 8), {3, 4}),
        ([1, 2, 3, 1, 2, 4, 1, 2], Rule(3, 7), {4}),
        ([7, 7, 7], Rule(3, 3), {7}),
        ([7, 7], Rule(3, 90), set()),  # the prompt ends in 7 too
        ([7, 7, 7], Rule(), set()),
        ([], Rule(2, 90), set()),
        ([7, 7], Rule(2, 2, (*range(8, 7 + MAX_WHITELIST), 7)), set()),
    ]
    requests = [(rule, [7, 7, 7], output, []) for output, rule, _ in cases]
    assert banned(block, requests) == [ids for _, _, ids in cases]


@both
def test_a_loop_is_met_on_time_unless_the_window_cannot_hold_it(block):
    def loop(period, length):
        return Rule(30, 90), [0], [10 + i % period for i in range(length)], []

    requests = [loop(61, 89), loop(61, 90), loop(62, 91), loop(62, 500)]
    assert banned(block, requests) == [set(), {10 + 90 % 61}, set(), set()]


@both
def test_each_draft_row_sees_the_drafts_before_it(block):
    requests = [
        (Rule(3, 20), [0], [1, 2, 3], [1, 2, 3, 1]),
        (Rule(2, 20), [0], [5], [-1, -1, -1]),  # placeholders, which must not be used as ids
    ]
    assert banned(block, requests) == [set(), set(), {3}, {1}, {2}, *[set()] * 4]


@both
@pytest.mark.parametrize("seed", range(3))
def test_random_batches_follow_the_definition(block, seed):
    rng = random.Random(seed)
    requests = [random_request(rng, [2, 40, 90, 128, 129, 257, 400]) for _ in range(16)]
    assert any(expected(requests))
    assert banned(block, requests) == expected(requests)


@both
def test_a_row_is_never_left_with_nothing_to_sample(block):
    far = [1, 4, *range(100, 300), 1, 3, 1]  # bans 4 and 3, in two passes of the kernel
    allowed = [{3: 1.0, 4: 2.0}, {3: 2.0, 4: 2.0}, {3: 2.0, 4: 1.0, VOCAB - 1: -9.0}, {}]
    logits = torch.full((len(allowed), VOCAB), -torch.inf, device=DEVICE)
    for row, values in zip(logits, allowed, strict=True):
        for token, value in values.items():
            row[token] = value
    block(logits, batch([(Rule(2, 400), [0], far, [])] * len(allowed)))
    left = [{i: x for i, x in enumerate(row) if x != -torch.inf} for row in logits.tolist()]
    assert left == [{4: 2.0}, {3: 2.0}, {VOCAB - 1: -9.0}, {}]


@both
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_a_models_own_logits_get_the_same_bans(block, dtype):
    rng = random.Random(0)
    history = batch([random_request(rng, [40, 257]) for _ in range(8)])
    narrow = torch.randn(len(history.slots), VOCAB, device=DEVICE).to(dtype)
    narrow[::2, 8:] = -torch.inf  # Some rows then have a banned token spared.
    wide, before = narrow.float(), narrow.clone()
    block(narrow, history)
    reference.block_ngrams(wide, history)
    assert torch.equal(narrow.float(), wide)
    assert not torch.equal(narrow, before)


@both
def test_nothing_is_written_outside_the_logits(block):
    padded = torch.zeros(3, 20, device=DEVICE)
    output = [1, 9, 1, 10, 1, 25, 1]
    block(padded[1:2, 3:13], batch([(Rule(2, 90), [0], output, [])]))
    assert padded.isinf().nonzero().tolist() == [[1, 3 + 9]]


def test_wrong_operands_are_refused():
    history = batch([(Rule(2, 2), [0], [1, 1], [])])
    logits = torch.zeros(1, 8, device=DEVICE)
    with pytest.raises(TypeError, match="float64"):
        kernel.block_ngrams(logits.double(), history)
    with pytest.raises(ValueError, match="1 contiguous rows"):
        kernel.block_ngrams(logits.expand(2, 8), history)
    with pytest.raises(ValueError, match="at most 128"):
        Rule(MAX_NGRAM + 1, 200).packed()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_full_size_batches_follow_the_definition(seed):
    rng = random.Random(seed)
    requests = [random_request(rng, [90, 128, 1024, 4096]) for _ in range(256)]
    assert banned(kernel.block_ngrams, requests, vocab=129_280) == expected(requests)


@pytest.mark.gpu
def test_a_captured_launch_reads_new_history():
    history = batch([(Rule(2, 90), [0], [1, 2, 3], [])])
    logits = torch.zeros(1, VOCAB, device=DEVICE)
    kernel.block_ngrams(logits, history)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on any host sync.
        kernel.block_ngrams(logits, history)
    assert not logits.isinf().any()
    history.tokens[0, 3] = 1
    graph.replay()
    assert logits.isinf().nonzero().tolist() == [[0, 2]]
