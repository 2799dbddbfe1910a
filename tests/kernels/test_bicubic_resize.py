import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from galley.kernels.bicubic_resize import kernel, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compare(resize, source, target, device="cpu"):
    """Mostly black and white, like print: the filter overshoots, and the clipping matters."""
    values = np.random.default_rng(source).integers(-255, 512, (source[1], source[0], 3))
    values = values.clip(0, 255).astype(np.uint8)
    # An axis at a time, since Pillow 13 chooses which goes first.
    across = Image.fromarray(values).resize((target[0], source[1]), Image.Resampling.BICUBIC)
    expected = np.array(across.resize(target, Image.Resampling.BICUBIC))
    found = resize(torch.from_numpy(values).to(device), *target)
    assert torch.equal(found.cpu(), torch.from_numpy(expected))


@settings(max_examples=60)
@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 9), st.integers(1, 9))
def test_the_reference_gives_pillows_bytes(width, new_width, height, new_height):
    compare(reference.resize, (width, height), (new_width, new_height))


@pytest.mark.parametrize(
    ("source", "target"),
    [((37, 21), (16, 30)), ((1, 1), (5, 3)), ((50, 9), (1, 1)), ((8, 9), (8, 4)), ((8, 9), (8, 9))],
)
def test_the_kernel_gives_pillows_bytes(source, target):
    compare(kernel.resize, source, target, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("source", [(1241, 1754), (2480, 3508), (1920, 1080), (99, 3000), (3, 2)])
@pytest.mark.parametrize("target", [(1280, 1920), (724, 1024), (512, 512), (640, 20480)])
def test_the_kernel_gives_pillows_bytes_for_whole_pages(source, target):
    compare(kernel.resize, source, target, DEVICE)


def test_an_image_may_start_at_any_address():
    batch = torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8, device=DEVICE)
    assert torch.equal(kernel.resize(batch[1], 9, 4), reference.resize(batch[1], 9, 4))


@pytest.mark.parametrize(
    ("spoil", "size", "message"),
    [
        (lambda t: t.float(), (2, 2), "uint8"),
        (lambda t: t.transpose(0, 1), (2, 2), "contiguous"),
        (lambda t: t, (0, 2), "empty"),
        (lambda t: t, (1 << 15, 1 << 15), "32-bit"),
    ],
)
def test_refuses_inputs_that_it_would_misread(spoil, size, message):
    with pytest.raises(ValueError, match=message):
        kernel.resize(spoil(torch.zeros(4, 5, 3, dtype=torch.uint8, device=DEVICE)), *size)
