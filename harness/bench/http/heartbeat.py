"""Finds how late the client reads."""

import asyncio
import math
from collections import Counter
from time import perf_counter

HEARTBEAT_MS = 5


class Heartbeat:
    """Counts, in milliseconds, how long a byte arriving at any moment would wait to be read.

    A stall counts once for each beat that it swallowed, so it weighs as much as it lasted.
    """

    def __init__(self) -> None:
        self._lags = Counter[float]()
        self._due = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._rests = False

    def start(self, lags: Counter[float]) -> None:
        self._lags, self._due = lags, perf_counter()
        self.note_reading()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = None, math.inf

    def note_round(self, *, next_is_planned: bool) -> None:
        """While rounds of reading are planned, no timer need wake the loop."""
        self._rests = next_is_planned
        self.note_reading()

    def note_reading(self) -> None:
        now = perf_counter()
        while self._due <= now:
            self._lags[round((now - self._due) * 1e5) / 100] += 1
            self._due += HEARTBEAT_MS / 1000
        if not (self._rests or self._timer) and self._due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self._due - now, self._beat)

    def _beat(self) -> None:
        self._timer = None
        self.note_reading()
