"""Runs the vision towers on square views of bytes: batched by size, in bounded memory."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from galley.server.engine.base.precompile import precompile

# Enough to fill a GPU: 12 tiles, or 4 whole pages. It also caps the towers' activations.
_BATCH_PIXELS = 12 * 640 * 640
# Any number of views is a sum of these, so few graphs serve all grids and nothing is padded.
_BATCHES = (12, 6, 4, 3, 2, 1)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    views: torch.Tensor
    features: torch.Tensor


class Encoder:
    def __init__(
        self,
        towers: Callable[[torch.Tensor], torch.Tensor],
        sides: Collection[int],
        dtype: torch.dtype,
        *,
        capture: bool,
        fused: Callable[[torch.Tensor], object] | None = None,
    ) -> None:
        """`fused` is the part of the towers that has Triton kernels for each side."""
        self._towers, self._fused = towers, fused
        self._sides = sorted(sides, reverse=True)
        self._dtype = dtype
        self._capture = capture
        self._warm = False
        self.graphs: dict[tuple[int, int], _Graph] = {}

    def __call__(self, groups: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each group of views, uint8 [n, side, side, 3], to its features [n, tokens, width]."""
        if not self._warm and groups[0].is_cuda:
            self._warm_up(groups[0].device)
        found: dict[int, torch.Tensor] = {}
        for side in {group.shape[1] for group in groups}:
            alike = {index: group for index, group in enumerate(groups) if group.shape[1] == side}
            views = torch.cat(list(alike.values()))
            # On the CPU a batch gains nothing, and attention takes a gigabyte or two a view.
            batches = views.split(split(len(views), side) if views.is_cuda else 1)
            features = torch.cat([self._encode(batch) for batch in batches])
            found.update(zip(alike, features.split([len(g) for g in alike.values()]), strict=True))
        return [found[index] for index in range(len(groups))]

    def _encode(self, views: torch.Tensor) -> torch.Tensor:
        if not self._capture:
            return self._forward(views)
        graph = self.graphs[views.shape[1], len(views)]
        graph.views.copy_(views)
        graph.graph.replay()
        return graph.features.clone()  # The graphs share their memory.

    def _forward(self, views: torch.Tensor) -> torch.Tensor:
        return self._towers(normalise(views, self._dtype))

    def _warm_up(self, device: torch.device) -> None:
        """Runs in vLLM's memory profile, so that it counts all the memory that a request needs."""
        staging = torch.zeros(_BATCH_PIXELS * 3, dtype=torch.uint8, device=device)

        def staged(count: int, side: int) -> torch.Tensor:
            return staging[: count * side * side * 3].view(count, side, side, 3)

        if fused := self._fused:
            pixels = (normalise(staged(1, side), self._dtype) for side in self._sides)
            precompile(lambda: list(map(fused, pixels)))()
        pool = torch.cuda.graph_pool_handle()
        for side in self._sides:
            for count in _batches(side):
                views = staged(count, side)
                self._forward(views)  # Kernels load here, outside the capture.
                if self._capture:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                        features = self._forward(views)
                    self.graphs[side, count] = _Graph(graph, views, features)
        self._warm = True


def normalise(views: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes [n, side, side, 3] to [n, 3, side, side] in -1..1, in the authors' order of steps."""
    # A GPU divides by a plain number through its reciprocal, which rounds differently.
    white = views.new_full((), 255, dtype=torch.float32)
    return (views / white).sub_(0.5).mul_(2).to(dtype).permute(0, 3, 1, 2)


def split(views: int, side: int) -> list[int]:
    sizes = []
    for size in _batches(side):
        whole, views = divmod(views, size)
        sizes += [size] * whole
    return sizes


def _batches(side: int) -> list[int]:
    return [count for count in _BATCHES if count * side * side <= _BATCH_PIXELS]
