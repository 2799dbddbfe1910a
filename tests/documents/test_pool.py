import asyncio
import os
import resource
import signal
import time

import numpy as np
import psutil
import pytest

from galley.server.core.errors import ApiError
from galley.server.documents import drawing, jobs
from galley.server.documents.pool import WorkerBugError, WorkerError, WorkerPool
from support.ocr.pages import pdf
from tests.documents.files import card


def in_pool(scenario, **options):
    async def main():
        pool = WorkerPool(**options)
        try:
            return await scenario(pool)
        finally:
            pool.close()

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("call", "error", "status", "cause"),
    [
        ((os.abort,), WorkerError, 400, "crashed the renderer"),
        ((bytearray, 4 << 30), WorkerError, 400, "more than 3 GiB"),
        ((int, "x"), WorkerBugError, 500, "internal error in Galley (ValueError)"),
    ],
)
def test_a_failure_costs_one_call(call, error, status, cause):
    async def scenario(pool):
        calls = pool.run(*call), pool.run(abs, -1), pool.run(abs, -2)
        return await asyncio.gather(*calls, return_exceptions=True)

    failure, *others = in_pool(scenario, count=2)
    assert (type(failure), failure.status) == (error, status)
    assert cause in failure.message
    assert others == [1, 2]


def test_a_call_that_hangs_is_ended():
    with pytest.raises(WorkerError, match=r"more than 0\.2 seconds"):
        in_pool(lambda pool: pool.run(time.sleep, 600), timeout=0.2)


def test_a_cancelled_call_ends_its_worker():
    async def scenario(pool):
        first = await pool.run(os.getpid)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.run(time.sleep, 600), 0.05)
        assert not psutil.pid_exists(first)
        return await pool.run(os.getpid)

    assert not psutil.pid_exists(in_pool(scenario, count=1))


def test_a_call_cancelled_while_its_worker_starts_leaves_no_process():
    async def scenario(pool):
        before = set(psutil.Process().children())
        call = asyncio.create_task(pool.run(time.sleep, 600))
        await asyncio.sleep(0)
        (worker,) = set(psutil.Process().children()) - before
        call.cancel()
        await asyncio.wait([call])
        assert not worker.is_running()

    in_pool(scenario)


def test_a_worker_imports_neither_torch_nor_a_file_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)

    async def scenario(pool):
        await pool.run(jobs.crop, jobs.PageRef(tmp_path / "a.pdf", 0, 72, 10**6), [])
        return await pool.run(eval, "list(__import__('sys').modules)")

    (tmp_path / "a.pdf").write_bytes(pdf([card()]))
    assert {"pypdfium2", "torch"} & set(in_pool(scenario)) == {"pypdfium2"}


def test_a_worker_that_died_idle_is_replaced():
    async def scenario(pool):
        first = await pool.run(os.getpid)
        os.kill(first, signal.SIGKILL)
        await asyncio.to_thread(os.waitid, os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert await pool.run(os.getpid) != first

    in_pool(scenario, count=1)


def test_a_refusal_comes_back_as_it_was_raised(tmp_path):
    (empty := tmp_path / "empty").touch()
    with pytest.raises(ApiError, match="The file is empty") as refusal:
        in_pool(lambda pool: pool.run(drawing.list_pages, empty, 1))
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_document")


@pytest.mark.parametrize("disk", [resource.RLIM_INFINITY, 400_000], ids=["free", "full"])
def test_large_arrays_come_back_whole_and_outlast_the_next_call(disk):
    rng = np.random.default_rng(0)
    sizes = [(300_001, 7, 150_000, 70_000), (90_000, 0)]
    sent = [[rng.integers(256, size=size, dtype=np.uint8) for size in each] for each in sizes]

    async def scenario(pool):
        await pool.run(resource.setrlimit, resource.RLIMIT_FSIZE, (disk, disk))
        return [await pool.run(list, arrays) for arrays in sent]

    for arrays, received in zip(sent, in_pool(scenario, count=1), strict=True):
        assert [array.tobytes() for array in received] == [array.tobytes() for array in arrays]
        assert all(array.flags.writeable for array in received)
