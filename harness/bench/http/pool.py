"""Keeps connections to one server alive and warm."""

import asyncio
import math
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from time import perf_counter

from llmconform.harness.bench.http.connect import Dialler
from llmconform.harness.bench.http.connection import Link
from llmconform.harness.bench.http.response import Reading
from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.core.errors import TransportError
from llmconform.providers.http import policy
from llmconform.providers.http.policy import KeepAlive, ReplyKind, reply_kind

PARALLEL_HANDSHAKES = 16
SLOW_HANDSHAKE = 0.001  # seconds; anything quicker can be done when a request needs it


class Pool:
    """There is no cap on the links in use, so no request ever queues here."""

    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self._idle: deque[Link] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._spares = 0
        self._quickest_handshake = math.inf
        self._keep_alive = KeepAlive()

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
            idle, after = began - link.idle_since, link.last_reply
            try:
                await self._converse(link, wire, record, tape)
                if after:
                    self._keep_alive.note_reuse(after)
                return
            except TransportError:
                if record.ended > record.sent:  # some of a reply came
                    raise
                waited = perf_counter() - record.sent
                record.exchange.resent = self._keep_alive.excuse(after, idle=idle, waited=waited)
                if not record.exchange.resent:
                    raise
        link = await self._open()
        record.connecting = perf_counter() - began
        await self._converse(link, wire, record, tape)

    async def _converse(self, link: Link, wire: bytes, record: Record, tape: TimedBody) -> None:
        link.listener = reading = Reading(record, tape)
        try:
            record.sent = record.ended = link.send(wire)
            link.await_reply()
            await reading.done
        finally:
            link.hand_over()
            link.listener = None
            reading.release()
            kind = reply_kind(record.exchange.status, record.exchange.headers)
            if reading.keep_alive and self._keep_alive.may_reuse(kind) and not link.is_sending:
                link.last_reply, link.idle_since = kind, record.ended
                self._idle.appendleft(link)  # a server with a thread for each link favours these
            elif reading.keep_alive and self._keep_alive.wants_trial(kind):
                self._start(self._try_out(link, kind))
            else:
                link.close()

    async def _try_out(self, link: Link, kind: ReplyKind) -> None:
        """Gives the server time to close a link. If it does not, its next drop is a failure."""
        try:
            await asyncio.sleep(policy.TRIAL)
            if link.is_open:
                self._keep_alive.note_reuse(kind)
        finally:
            link.close()

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._opening.add(task := asyncio.create_task(work))
        task.add_done_callback(self._opening.discard)

    def _take(self) -> Link | None:
        if len(self._idle) + len(self._opening) <= self._spares and self._spares:
            self._start(self._add())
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
