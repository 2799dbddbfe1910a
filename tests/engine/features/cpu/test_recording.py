"""Replayed steps against plain ones, on a small model with vLLM's own kernels."""

from types import SimpleNamespace

import pytest
import torch
from vllm import _custom_ops as ops
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.platforms import current_platform

from galley.server.engine.features.cpu import eager

pytestmark = pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build")
WIDTH = 64


class Model:
    """`twist` is applied after each layer."""

    def __init__(self, twist=lambda x: x):
        torch.manual_seed(0)
        self.runs, self.twist = 0, twist
        self.table, self.weight = torch.randn(100, WIDTH), torch.randn(WIDTH)
        self.layers = [ops.create_onednn_mm(torch.randn(2 * WIDTH, WIDTH).t()) for _ in range(3)]

    def __call__(self, ids, embeds=None):
        self.runs += 1
        x = torch.nn.functional.embedding(ids, self.table) if embeds is None else embeds
        first = residual = x * 2
        for layer in self.layers:
            gate, up = ops.onednn_mm(layer, x, None).chunk(2, -1)
            x = torch.nn.functional.silu(gate) * up.reshape(-1).view(up.shape)
            torch.ops._C.fused_add_rms_norm(x, residual, self.weight, 1e-5)
            wide = x.to(torch.float64)
            x = self.twist((wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).float())
        return x + first


@pytest.fixture(autouse=True)
def step():
    context = SimpleNamespace(attn_metadata={}, skip_compiled=False, scale=1)
    with torch.inference_mode(), override_forward_context(context):
        yield context


def test_replays_give_the_same_bits_for_new_inputs_and_keep_earlier_results():
    model, plain = Model(), Model()
    replaying = eager.Replaying(model)
    steps = [(torch.randint(100, (size,)), None) for size in [1, 5, 64] * 6]
    steps += [(torch.zeros(5, dtype=int), torch.randn(5, WIDTH)) for _ in range(6)]

    found = [replaying(ids, embeds=embeds) for ids, embeds in steps]

    for output, (ids, embeds) in zip(found, steps, strict=True):
        assert torch.equal(output, plain(ids, embeds))
    assert model.runs == 4 * 4  # For each shape: three plain steps, and one to record.


def test_a_long_step_and_a_dummy_one_are_not_recorded(step):
    replaying = eager.Replaying(Model())
    for _ in range(3):
        replaying(torch.zeros(eager.MAX_TOKENS + 1, dtype=int))
    step.attn_metadata = None
    for _ in range(3):
        replaying(torch.zeros(1, dtype=int))

    assert not replaying.proven


@pytest.mark.parametrize(
    "twist",
    [
        lambda x: x * 2 if x[0, 0] > 0 else x,
        lambda x: x * get_forward_context().scale,
        torch.sin,
        lambda x: torch.from_numpy(x.numpy() * 2),
    ],
    ids=["a branch on data", "the step's metadata", "an unknown operator", "work outside torch"],
)
def test_a_model_that_cannot_be_recorded_still_gives_its_own_results(twist, step):
    replaying, plain = eager.Replaying(Model(twist)), Model(twist)

    for step.scale in range(1, 6):
        ids = torch.tensor([step.scale])
        assert torch.equal(replaying(ids), plain(ids))
    assert not replaying.proven
