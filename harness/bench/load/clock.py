"""An event loop that keeps time to a fraction of a millisecond, and knows when it is late."""

import asyncio
import select
import selectors
from collections import Counter
from time import perf_counter

EPOLL_TICK = 0.001
LARGEST_SELECTABLE_FD = 1023
HEARTBEAT_MS = 5


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to whole milliseconds, so `select` takes over the last one."""

    def __init__(self) -> None:
        super().__init__()
        is_selectable = hasattr(select, "epoll") and self.fileno() <= LARGEST_SELECTABLE_FD
        self._own = [self.fileno()] if is_selectable else []

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and self._own:
            if timeout > EPOLL_TICK:
                return super().select(timeout - EPOLL_TICK)
            if not select.select(self._own, (), (), timeout)[0]:
                return []
            timeout = 0
        return super().select(timeout)


def precise_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_PreciseSelector())


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - perf_counter())


class Heartbeat:
    """Counts, in milliseconds, how long a byte arriving at any moment would wait to be read.

    A stall counts once for each beat that it swallowed, so it weighs as much as it lasted.
    """

    def __init__(self, lags: Counter[float]) -> None:
        self._lags, self._loop = lags, asyncio.get_running_loop()
        self._next: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._beat(perf_counter())

    def stop(self) -> None:
        if self._next:
            self._next.cancel()

    def _beat(self, due: float) -> None:
        now = perf_counter()
        while due <= now:
            self._lags[round((now - due) * 1e5) / 100] += 1
            due += HEARTBEAT_MS / 1000
        self._next = self._loop.call_later(due - now, self._beat, due)
