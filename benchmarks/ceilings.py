"""What this GPU can do at best, measured: the yardsticks for a kernel's distance from its limit."""

import torch

from benchmarks.timing import graph_us


def bytes_per_us() -> float:
    """Of a kernel that streams a large tensor, counting what is read and what is written."""
    source = torch.randn(128 << 20, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / graph_us(lambda: torch.neg(source, out=target), calls=2, repeats=5)


def fp8_flops_per_us() -> float:
    """Of a large cuBLAS product on random data."""
    size = 8192
    a, b = (torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")

    def multiply() -> None:
        torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    return 2 * size**3 / graph_us(multiply, calls=2, repeats=5)


def launch_us() -> float:
    """Of a kernel that does next to nothing, inside a graph."""
    cell = torch.zeros(1, device="cuda")
    return graph_us(lambda: cell.add_(1))
