"""An event loop that keeps time to a fraction of a millisecond, and knows when it is late."""

import asyncio
import math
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
        self._lags, self._due = lags, math.inf
        self._next: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._due = perf_counter()
        self._beat()

    def stop(self) -> None:
        if self._next:
            self._next.cancel()

    def note_reading(self) -> None:
        """Ends the wait of each beat that is due."""
        now = perf_counter()
        while self._due <= now:
            self._lags[round((now - self._due) * 1e5) / 100] += 1
            self._due += HEARTBEAT_MS / 1000

    def _beat(self) -> None:
        self.note_reading()
        self._next = asyncio.get_running_loop().call_later(self._due - perf_counter(), self._beat)
