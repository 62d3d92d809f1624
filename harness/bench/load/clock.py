"""An event loop that keeps time to a fraction of a millisecond."""

import asyncio
import select
import selectors
from time import perf_counter

EPOLL_TICK = 0.001
LARGEST_SELECTABLE_FD = 1023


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
