import asyncio

import pytest

from llmconform.harness.bench.load import deadlines
from llmconform.harness.bench.load.deadlines import Deadlines


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(deadlines, "NEAR_SECONDS", 0.02)


async def timed_out_after(watcher, seconds, work=5):
    """None if the work ended first."""
    began = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(None) as limit:
            watcher.add(limit, seconds)
            try:
                return await asyncio.sleep(work)
            finally:
                watcher.drop(limit)
    except TimeoutError:
        return limit.when() - began


async def test_near_and_distant_deadlines_are_kept_exactly():
    watcher, limits = Deadlines(), [0.11, 0.01, 0.05, 0.021]
    ends = await asyncio.gather(*(timed_out_after(watcher, seconds) for seconds in limits))
    assert ends == pytest.approx(limits, abs=0.009)


async def test_work_that_ends_in_time_leaves_the_deadlines_of_the_rest_alone():
    watcher = Deadlines()
    quick, slow = timed_out_after(watcher, 5, work=0), timed_out_after(watcher, 0.07)
    assert [end is None for end in await asyncio.gather(quick, slow)] == [True, False]


def test_one_loop_may_follow_another():
    watcher = Deadlines()
    assert asyncio.run(timed_out_after(watcher, 5, work=0)) is None
    assert asyncio.run(timed_out_after(watcher, 0.05))
