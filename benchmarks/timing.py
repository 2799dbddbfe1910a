"""What the benchmarks share: alternating rounds, clocks for GPU work, and a quiet machine.

On a machine that runs other work, set `BENCHMARK_GUARD` to a command that prints a line once the
machine is yours and keeps it so until its input closes, such as
`flock /tmp/gpu.lock sh -c 'echo; cat'`. Only timed sections run under it.
"""

import itertools
import math
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import psutil

if TYPE_CHECKING:
    import torch

Work = Callable[[], object]
Arm = TypeVar("Arm")
Figure = TypeVar("Figure")


def alternating(
    arms: Collection[Arm], rounds: int, measure: Callable[[Arm], Figure]
) -> dict[Arm, list[Figure]]:
    """Measure each arm once a round. Every other round runs in reverse order, to cancel drift."""
    figures: dict[Arm, list[Figure]] = {arm: [] for arm in arms}
    for number in range(rounds):
        for arm in reversed(figures) if number % 2 else figures:
            figures[arm].append(measure(arm))
    return figures


def settle() -> None:
    """Wait for idle cores. After a request vLLM's processes spin for a second, waiting for more."""
    for _ in range(25):
        if max(psutil.cpu_percent(0.2, percpu=True)) < 50:
            return


def spread(values: Iterable[float]) -> list[float]:
    """The median, the lowest and the highest: one cell of a result."""
    ordered = sorted(values)
    return [statistics.median(ordered), ordered[0], ordered[-1]]


def versus(ours: list[float], theirs: list[float], peer: str = "`vllm serve`") -> dict[str, object]:
    """Each side's median, and the ratios of the rounds."""
    ratios = (one / other for one, other in zip(ours, theirs, strict=True))
    medians = {"Galley": statistics.median(ours), peer: statistics.median(theirs)}
    return medians | {"ratio": spread(ratios)}


def interval(ours: list[float], theirs: list[float]) -> dict[str, str]:
    """Holds the true median ratio with at least 95 % confidence, whatever the noise is like."""
    ratios, count = sorted(a / b for a, b in zip(ours, theirs, strict=True)), len(ours)
    chances = itertools.accumulate(math.comb(count, rank) / 2**count for rank in range(count))
    outside = sum(chance <= 0.025 for chance in chances)
    text = f"{ratios[outside - 1]:.2f} to {ratios[-outside]:.2f}" if outside else "too few rounds"
    return {"95 % interval of the median": text}


@contextmanager
def exclusive() -> Iterator[None]:
    """Hold the machine for a timed section. Sections nest, and child processes inherit the hold."""
    command = os.environ.pop("BENCHMARK_GUARD", None)
    if command is None:
        yield
        return
    try:
        pipe = subprocess.PIPE
        with subprocess.Popen(shlex.split(command), stdin=pipe, stdout=pipe) as guard:
            if guard.stdout is None or not guard.stdout.readline():
                raise RuntimeError(f"BENCHMARK_GUARD ended without granting the machine: {command}")
            yield
        if guard.returncode:
            raise RuntimeError("BENCHMARK_GUARD lost the machine during a timed section")
    finally:
        os.environ["BENCHMARK_GUARD"] = command


def graph_us(work: Work, *, cold: bool = False, calls: int = 20, repeats: int = 15) -> float:
    """Median device microseconds for one call of `work`, replayed from a CUDA graph.

    With `cold`, the L2 cache is overwritten before each call, as the other layers of a model would
    do, and the time of a graph that only overwrites it is taken off.
    """
    import torch

    if not cold:
        graph = _capture(work, calls)
        with exclusive():
            return statistics.median(_replay_us(graph) for _ in range(repeats)) / calls

    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    # Read, not written: dirty lines would make `work` pay for their write-back.
    filler = torch.ones(cache_bytes, dtype=torch.float32, device="cuda")
    both = _capture(lambda: (filler.sum(), work()), calls)
    alone = _capture(filler.sum, calls)
    with exclusive():
        gaps = [_replay_us(both) - _replay_us(alone) for _ in range(repeats)]
    return statistics.median(gaps) / calls


def wall_us(work: Work, *, calls: int = 1, repeats: int = 15) -> float:
    """Median microseconds on the host's clock for one call, from launch until the device is idle.

    This is the clock for work that no graph can hold: Python loops, copies, host syncs.
    """
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    for _ in range(3):
        work()
    samples = []
    with exclusive():
        for _ in range(repeats):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            wait()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples) / calls * 1e6


def _capture(work: Work, calls: int) -> "torch.cuda.CUDAGraph":
    import torch

    for _ in range(2):  # Compilation and lazy allocations must not happen during capture.
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    graph.replay()
    torch.cuda.synchronize()
    return graph


def _replay_us(graph: "torch.cuda.CUDAGraph") -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # Keeps the device busy while the timed replay is launched.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
