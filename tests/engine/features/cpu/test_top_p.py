import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch as stock

from galley.server.engine.features.cpu.top_p import truncate

SIZE = 9000


def rows(seed, count=64):
    """From flat to sharp, with bfloat16's ties, and some as a grammar leaves them."""
    random = torch.Generator().manual_seed(seed)

    def pick(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), (count,), generator=random)]

    logits = torch.randn(count, SIZE, generator=random).bfloat16().float()
    logits *= pick(0.0, 0.1, 2.0, 4.0, 30.0)[:, None]
    logits[torch.arange(SIZE) >= pick(1, 5, 256, 300, SIZE, SIZE, SIZE)[:, None]] = -torch.inf
    k = pick(1, 20, 255, 256, 257, 5000, SIZE, SIZE, SIZE).int()
    return logits, k, pick(1e-9, 0.3137, 0.9013, 0.9907, 1.0)


@pytest.mark.parametrize("with_k", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_that_stay_are_vllms_or_their_equals(seed, with_k):
    logits, k, p = rows(seed)
    k = k if with_k else None
    ours, theirs = truncate(stock, logits.clone(), k, p), stock(logits.clone(), k, p)
    assert torch.equal(ours[ours > -torch.inf], logits[ours > -torch.inf])
    # At a p of 1, vLLM also drops tokens whose chance rounds to 0.
    assert torch.equal(ours[p < 1].sort().values, theirs[p < 1].sort().values)
    assert torch.equal(ours[p == 1].softmax(1), theirs[p == 1].softmax(1))


def test_a_row_does_not_depend_on_the_others():
    logits, k, p = rows(9, count=24)
    together = truncate(stock, logits.clone(), k, p)
    for at in range(len(logits)):
        own = slice(at, at + 1)
        assert torch.equal(truncate(stock, logits[own].clone(), k[own], p[own]), together[own])


def test_only_a_flat_row_is_sorted_whole():
    sorted_whole = []

    def watched(logits, k, p):
        sorted_whole.extend(p.tolist())
        return stock(logits, k, p)

    logits = torch.randn(4, SIZE, generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([[8.0], [2.0], [0.01], [0.01]])
    truncate(watched, logits, None, torch.tensor([0.5, 0.75, 0.875, 1.0]))
    assert sorted_whole == [0.875]
