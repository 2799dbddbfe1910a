"""Eager mode as the CPU's default, and the kernels that make up for it. No engine starts."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from galley.server.engine.features.cpu import eager
from galley.server.engine.features.cpu import feature as cpu
from tests.engine.features.mtp.planning import decide

pytestmark = pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The kernels take the first two.
SHAPES = [(1, 576), (7, 64), (3, 100), (2, 3, 64)]


@pytest.mark.parametrize(
    ("flags", "is_eager", "fused"),
    [
        ([], True, True),
        (["--kernels", "off"], True, False),
        (["--enforce-eager"], True, False),
        (["--no-enforce-eager"], False, False),
        (["-O2"], False, False),
        (["-cc.mode=3"], False, False),
    ],
)
def test_the_model_is_compiled_only_on_request(model, monkeypatch, flags, is_eager, fused):
    monkeypatch.setattr(cpu.shutil, "which", lambda name: name)
    launch = decide(model, *flags, runner="V1")

    assert launch.args.enforce_eager == is_eager
    assert launch.plugins["cpu"] == {"eager": is_eager, "fused": fused, "top_p": "off" not in flags}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("inputs", [1, 2])
def test_a_norm_gives_what_vllms_gives(dtype, shape, inputs):
    torch.manual_seed(0)
    norm = SimpleNamespace(has_weight=True, pass_weight=True, pass_weight_add=True)
    norm.variance_epsilon, norm.variance_size_override = 1e-5, None
    norm.weight = torch.randn(shape[-1]).to(dtype)
    tensors = [torch.randn(shape).to(dtype) for _ in range(inputs)]

    expected = RMSNorm.forward_native(norm, *tensors)
    found = eager.normalise(RMSNorm.forward_native, norm, *tensors)
    torch.testing.assert_close(found, expected, rtol=4 * torch.finfo(dtype).eps, atol=1e-5)
