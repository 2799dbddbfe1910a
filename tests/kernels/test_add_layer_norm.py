import pytest
import torch

from galley.kernels.add_layer_norm import kernel, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def operands(shape, dtype):
    torch.manual_seed(0)
    sizes = (shape, shape, shape[-1:], shape[-1:])
    # The mean is far from zero, which a variance from the sum of squares would not survive.
    return [(torch.randn(size, device=DEVICE) + 30 * (size == shape)).to(dtype) for size in sizes]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(1, 768), (2, 3, 3, 768), (5, 1024), (7, 20)])
def test_the_kernel_gives_torchs_sum_and_its_norm(shape, dtype):
    stream, *rest = operands(shape, dtype)
    total = stream.clone()
    expected = reference.add_layer_norm(total, *rest, 1e-6)
    found = kernel.add_layer_norm(stream, *rest, 1e-6)
    assert torch.equal(stream, total)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=2 * torch.finfo(dtype).eps)


def test_refuses_inputs_that_it_would_misread():
    stream, delta, weight, bias = operands((8, 8), torch.float32)
    with pytest.raises(ValueError, match="contiguous"):
        kernel.add_layer_norm(stream, delta.T, weight, bias, 1e-6)
    with pytest.raises(ValueError, match="shapes"):
        kernel.add_layer_norm(stream, delta[:1], weight, bias, 1e-6)
