import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from galley.server.core.limits import GiB
from galley.server.core.shares import Need
from galley.server.several.division import CONTEXT_BYTES, Divider, divide


def gpu(weights, **fields):
    usual = {"has_cache": True, "memory": 80 * GiB, "gpus": 1, "utilization": 0.92}
    return Need(int(weights * GiB), **usual | fields)


def gib(needs):
    return [round(80 * share.utilization, 1) for share in divide(needs, 8)]


@given(st.lists(st.tuples(st.floats(0.05, 12), st.booleans()), min_size=2, max_size=5))
def test_models_that_fit_get_their_weights_and_never_too_much(models):
    needs = [gpu(weights, has_cache=has_cache) for weights, has_cache in models]
    sizes = [share.utilization * 80 * GiB for share in divide(needs, 8)]
    assert all(size > need.weights + GiB / 2 for size, need in zip(sizes, needs, strict=True))
    used = sum(sizes) + (len(needs) - 1) * CONTEXT_BYTES
    assert used <= 0.92 * 80 * GiB + 1e4
    if any(need.has_cache for need in needs):
        assert used > 0.919 * 80 * GiB


def test_an_encoder_takes_little_and_a_small_model_has_room_to_work():
    assert gib([gpu(16), gpu(0.5), gpu(0.1, has_cache=False)]) == [55.3, 14.7, 2.1]


def test_the_operators_sizes_are_kept():
    needs = [
        gpu(1, utilization=0.25, is_own=True),
        gpu(1, cache_bytes=GiB),
        gpu(1, utilization=0.5),
    ]
    assert gib(needs) == [20, 4, 14.5]


def test_models_spread_over_the_gpus():
    needs = [
        gpu(1, gpus=4),
        gpu(40, gpus=4, workers=2),
        gpu(20, gpus=4, devices=[0]),
        gpu(2, gpus=4),
    ]
    shares = divide(needs, 8)
    assert [share.devices for share in shares] == [[3], [1, 2], [0], [3]]
    assert [share.utilization for share in shares[1:3]] == [0.92, 0.92]


@pytest.mark.parametrize(("memory", "cache"), [(64, 2), (16, 1)])
def test_the_cpus_cores_and_memory_are_divided(memory, cache):
    needs = [Need(size, True, memory * GiB) for size in (3 * GiB, GiB, GiB // 10)]
    assert [(s.threads, s.cache_gib) for s in divide(needs, 16)] == [
        (8, cache),
        (4, cache),
        (2, cache),
    ]
    assert [share.threads for share in divide(needs, 2)] == [1, 1, 1]


@pytest.mark.parametrize(("gpus", "most"), [(0, 2), (1, 1), (2, 2)])
def test_one_model_loads_on_a_gpu_at_a_time(gpus, most):
    loading, counts = [], []

    async def load(divider, index):
        async with divider.loading(index, gpu(1, gpus=gpus)):
            loading.append(index)
            await asyncio.sleep(0.01)
            counts.append(len(loading))
            loading.remove(index)

    async def both():
        divider = Divider(2, 8)
        await asyncio.wait_for(asyncio.gather(load(divider, 0), load(divider, 1)), 30)

    asyncio.run(both())
    assert max(counts) == most
