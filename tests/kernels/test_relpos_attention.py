import pytest
import torch

from galley.kernels.relpos_attention import kernel, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def inputs(views, side, window, heads, dtype):
    generator = torch.Generator().manual_seed(side * window)
    shapes = [(views, side, side, 3, heads, 64), (3, heads, 64), *[(2 * window - 1, 64)] * 2]
    qkv, padding, by_row, by_column = (torch.randn(s, generator=generator) for s in shapes)
    return [t.to(DEVICE, dtype) for t in (qkv, padding, by_row / 8, by_column / 8)]


def compare(views, side, window, heads, dtype):
    given = inputs(views, side, window, heads, dtype)
    torch.testing.assert_close(
        kernel.relpos_attention(*given),
        reference.relpos_attention(*given),
        atol=TOLERANCE[dtype],
        rtol=TOLERANCE[dtype],
    )


@pytest.mark.parametrize(
    ("views", "side", "window", "heads", "dtype"),
    [
        (2, 8, 8, 2, torch.float32),  # global, one patch of keys
        (1, 19, 19, 1, torch.float32),  # global, with a partial patch and a long table
        (1, 16, 14, 1, torch.float32),  # SAM's window, mostly padding at the edges
        (2, 6, 3, 2, torch.float32),  # windows that fit exactly
        (1, 5, 14, 1, torch.float16),  # a grid smaller than its window
    ],
)
def test_matches_the_reference(views, side, window, heads, dtype):
    compare(views, side, window, heads, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("windowed", [True, False])
@pytest.mark.parametrize(
    ("side", "dtype"),
    [*((side, torch.bfloat16) for side in (32, 40, 48, 64, 80)), (40, torch.float16)],
)
def test_matches_the_reference_at_every_size_of_view(side, dtype, windowed):
    compare(2, side, 14 if windowed else side, 12, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [14, 40])
def test_a_view_gets_the_same_bits_in_any_batch_and_from_a_graph(window):
    qkv, *rest = inputs(3, 40, window, 12, torch.bfloat16)
    alone = kernel.relpos_attention(qkv[2:], *rest)
    static = torch.zeros_like(qkv)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel.relpos_attention(static, *rest)
    static.copy_(qkv)
    graph.replay()
    assert torch.equal(out[2:], alone)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t[:, :-1], "qkv must be"),
        (0, lambda t: t.transpose(1, 2), "contiguous"),
        (1, lambda t: t[:2], "padding must be"),
        (2, lambda t: t[:-2], "both tables"),
        (3, lambda t: t.half(), "one type"),
    ],
)
def test_refuses_inputs_that_it_would_misread(index, spoil, message):
    given = inputs(1, 4, 4, 1, torch.float32)
    given[index] = spoil(given[index])
    with pytest.raises(ValueError, match=message):
        kernel.relpos_attention(*given)
