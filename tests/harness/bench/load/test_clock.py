import asyncio
import time
from collections import Counter

from llmconform.harness.bench.load.clock import HEARTBEAT_MS, Heartbeat


async def test_a_stall_counts_for_as_long_as_it_lasted_and_nothing_counts_after_the_stop():
    lags = Counter()
    heartbeat = Heartbeat(lags)
    heartbeat.start()
    time.sleep(10.5 * HEARTBEAT_MS / 1000)  # blocks the loop, as a busy client does
    await asyncio.sleep(0.001)
    heartbeat.stop()
    counted = lags.total()
    await asyncio.sleep(3 * HEARTBEAT_MS / 1000)
    assert lags.total() == counted > 10
    assert max(lags) > 9 * HEARTBEAT_MS
