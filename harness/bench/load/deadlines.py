"""Times requests out, without a timer for each: hundreds of those slow the loop's every nap."""

import asyncio

NEAR_SECONDS = 1.0


class Deadlines:
    """Sets a timeout going only once it is near."""

    def __init__(self) -> None:
        self._distant: dict[asyncio.Timeout, float] = {}
        self._next_look: asyncio.TimerHandle | None = None

    def add(self, timeout: asyncio.Timeout, seconds: float) -> None:
        """`timeout` has been entered, and must be dropped before it is left."""
        loop = asyncio.get_running_loop()
        if seconds <= NEAR_SECONDS:
            timeout.reschedule(loop.time() + seconds)
            return
        self._distant[timeout] = loop.time() + seconds
        self._next_look = self._next_look or loop.call_later(NEAR_SECONDS, self._look)

    def drop(self, timeout: asyncio.Timeout) -> None:
        self._distant.pop(timeout, None)
        if self._next_look and not self._distant:
            self._next_look.cancel()
            self._next_look = None

    def _look(self) -> None:
        loop = asyncio.get_running_loop()
        near = loop.time() + NEAR_SECONDS
        for timeout in [timeout for timeout, when in self._distant.items() if when <= near]:
            timeout.reschedule(self._distant.pop(timeout))
        self._next_look = loop.call_at(near, self._look)
