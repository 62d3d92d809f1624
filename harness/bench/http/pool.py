"""Keeps connections to one server alive and warm."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from time import perf_counter

from llmconform.harness.bench.http.connect import Dialler
from llmconform.harness.bench.http.connection import Link
from llmconform.harness.bench.http.response import Reading
from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.errors import TransportError

PARALLEL_HANDSHAKES = 16
SLOW_HANDSHAKE = 0.001  # seconds; anything quicker can be done when a request needs it
LONG_IDLE = 1.0  # seconds, after which a server may be closing a kept-alive connection


class Pool:
    """There is no cap on the links in use, so no request ever queues here."""

    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self._idle: deque[Link] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._spares = 0
        self._quickest_handshake = math.inf
        self._keeps_alive: bool | None = None  # unknown until a link has been used twice

    async def warm(self, connections: int, rate: float | None) -> None:
        while (missing := connections - len(self._idle)) > 0:
            before = len(self._idle)
            await asyncio.gather(*(self._add() for _ in range(min(missing, PARALLEL_HANDSHAKES))))
            if len(self._idle) == before:  # the requests will meet the same failure, and report it
                return
        if rate and self._quickest_handshake > SLOW_HANDSHAKE:
            self._spares = 2 + math.ceil(3 * rate * self._quickest_handshake)

    async def close(self) -> None:
        self._spares = 0
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)
        while self._idle:
            self._idle.pop().close()

    async def exchange(self, wire: bytes, record: Record, tape: TimedBody) -> None:
        began = perf_counter()
        if link := self._take():
            idle, reused = began - link.idle_since, link.replies > 0
            try:
                await self._converse(link, wire, record, tape)
                if reused:
                    self._keeps_alive = True
                return
            except TransportError:
                if not self._was_stale(record, idle, reused):
                    raise
            record.resent = True
        link = await self._open()
        record.connecting = perf_counter() - began
        await self._converse(link, wire, record, tape)

    def _was_stale(self, record: Record, idle: float, reused: bool) -> bool:
        """Whether the server was closing the link as we wrote, which HTTP allows it to do."""
        if record.ended > record.sent or perf_counter() - record.sent > LONG_IDLE:
            return False
        if idle > LONG_IDLE:
            return True
        if reused and not self._keeps_alive:  # it closes after every reply, without saying so
            self._keeps_alive = False
            return True
        return False

    async def _converse(self, link: Link, wire: bytes, record: Record, tape: TimedBody) -> None:
        link.listener = reading = Reading(record, tape)
        try:
            record.sent = record.ended = link.send(wire)
            await reading.done
        finally:
            link.listener = None
            reading.release()
            if reading.keep_alive and self._keeps_alive is not False and not link.is_sending:
                link.replies += 1
                link.idle_since = record.ended
                self._idle.appendleft(link)  # a server with a thread for each link favours these
            else:
                link.close()

    def _take(self) -> Link | None:
        if len(self._idle) + len(self._opening) <= self._spares and self._spares:
            self._opening.add(task := asyncio.create_task(self._add()))
            task.add_done_callback(self._opening.discard)
        while self._idle:
            if (link := self._idle.popleft()).is_open:
                return link
        return None

    async def _add(self) -> None:
        with suppress(TransportError):
            self._idle.append(await self._open())

    async def _open(self) -> Link:
        began = perf_counter()
        link = await self._dialler.open()
        self._quickest_handshake = min(self._quickest_handshake, perf_counter() - began)
        return link
