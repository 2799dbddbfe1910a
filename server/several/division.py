"""Divides the GPUs' memory, or the CPU's cores and memory, among the models."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator

from galley.server.core.limits import GiB
from galley.server.core.shares import Need, Share

# A process's CUDA context, which vLLM does not count in its share.
CONTEXT_BYTES = 3 * GiB // 4
# For the activations of a model whose cache is absent, or has a given size.
WORKING_BYTES = 2 * GiB
# On the CPU: what a single model's cache gets, and what its engine's processes take.
CACHE_GIB = 2
PROCESS_BYTES = 2 * GiB


class Divider:
    """The shares are settled once, so a restarted model gets the same again."""

    def __init__(self, models: int, cores: int) -> None:
        self._needs: list[Need | None] = [None] * models
        self._cores = cores
        self._shares: list[Share] = []
        self._settled = asyncio.Event()
        self._loading: dict[int | str, asyncio.Lock] = {}

    @contextlib.asynccontextmanager
    async def loading(self, index: int, need: Need) -> AsyncIterator[Share]:
        """vLLM measures itself by the GPU's free memory, so one model loads there at a time."""
        self._needs[index] = need
        if not self._shares and all(self._needs):
            self._shares = divide([each for each in self._needs if each], self._cores)
            self._settled.set()
        await self._settled.wait()
        async with contextlib.AsyncExitStack() as held:
            for device in sorted(set(self._shares[index].devices or ()), key=str):
                await held.enter_async_context(self._loading.setdefault(device, asyncio.Lock()))
            yield self._shares[index]


def divide(needs: list[Need], cores: int) -> list[Share]:
    return _gpus(needs) if needs[0].gpus else _cpu(needs, cores)


def _cpu(needs: list[Need], cores: int) -> list[Share]:
    # Small models run in float32, at twice their files' size.
    taken = sum(need.workers * (2 * need.weights + PROCESS_BYTES) for need in needs)
    caches = sum(need.workers for need in needs if need.has_cache)
    room = (min(need.memory for need in needs) - taken) // GiB // max(caches, 1)
    cache = min(max(room, 1), CACHE_GIB)
    return [
        Share(threads=max(int(cores * _part(need, needs)) // need.workers, 1), cache_gib=cache)
        for need in needs
    ]


def _gpus(needs: list[Need]) -> list[Share]:
    places, shares = _place(needs), []
    for need, devices in zip(needs, places, strict=True):
        beside = ([n for n, d in zip(needs, places, strict=True) if gpu in d] for gpu in devices)
        fraction = _fixed(need) or min(_flexible(need, together) for together in beside)
        # Where the models cannot fit, vLLM says which one does not.
        shares.append(Share(devices, min(max(math.floor(fraction * 1e4 + 1e-6) / 1e4, 0.01), 1.0)))
    return shares


def _place(needs: list[Need]) -> list[list[int | str]]:
    """The largest first, each on the GPUs that hold least."""
    load: Counter[int | str] = Counter()
    places: list[list[int | str]] = [[] for _ in needs]
    for index in sorted(range(len(needs)), key=lambda i: (not needs[i].devices, -needs[i].weights)):
        need = needs[index]
        emptiest = sorted(range(need.gpus), key=load.__getitem__)[: need.workers]
        places[index] = need.devices or [*sorted(emptiest)]
        load.update(dict.fromkeys(places[index], need.weights + WORKING_BYTES))
    return places


def _fixed(need: Need) -> float:
    """The fraction of a GPU, or 0 for a model that can use whatever is left."""
    if need.is_own:
        return need.utilization
    if need.has_cache and need.cache_bytes is None:
        return 0.0
    return (need.weights + (need.cache_bytes or 0) + WORKING_BYTES) / need.memory


def _flexible(need: Need, together: list[Need]) -> float:
    contexts = (len(together) - 1) * CONTEXT_BYTES
    room = (need.utilization - sum(map(_fixed, together))) * need.memory - contexts
    flexible = [each for each in together if not _fixed(each)]
    weights = sum(each.weights for each in flexible)
    if room <= weights:  # Quantising as they load may still make them fit.
        return room * need.weights / weights / need.memory
    return (need.weights + (room - weights) * _part(need, flexible)) / need.memory


def _part(need: Need, among: list[Need]) -> float:
    """Half goes by the weights' size, and half equally: a small model needs room to work too."""
    return (need.weights / sum(each.weights for each in among) + 1 / len(among)) / 2
