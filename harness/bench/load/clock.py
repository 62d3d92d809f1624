"""An event loop that keeps time to a fraction of a millisecond, and knows when it is late."""

import asyncio
import gc
import select
import selectors
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

EPOLL_TICK = 0.001
LARGEST_SELECTABLE_FD = 1023
HEARTBEAT_MS = 5
SPARE_OBJECTS, OBJECTS_A_STREAM = 10_000, 100


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to whole milliseconds, so `select` takes over the last one."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and hasattr(select, "epoll") and self.fileno() <= LARGEST_SELECTABLE_FD:
            if timeout > EPOLL_TICK:
                return super().select(timeout - EPOLL_TICK)
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


def precise_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_PreciseSelector())


@contextmanager
def few_collections(streams: float) -> Iterator[None]:
    """Walking all that is imported or in flight would stall the loop for tens of milliseconds.

    So the collector runs only once more objects have piled up than the streams account for.
    """
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(SPARE_OBJECTS + round(OBJECTS_A_STREAM * streams))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - perf_counter())


async def watch_lag(lags: Counter[float]) -> None:
    """Counts, in milliseconds, how long a byte arriving at any moment would wait to be read.

    A stall counts once for each heartbeat that it swallowed, so it weighs as much as it lasted.
    """
    due = perf_counter()
    while True:
        await sleep_until(due)
        now = perf_counter()
        while due <= now:
            lags[round((now - due) * 1000, 2)] += 1
            due += HEARTBEAT_MS / 1000
