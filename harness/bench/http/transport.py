"""Carries a benchmark's first contact over the sockets that will carry its load.

So what it learns holds for those, and no HTTP library or SDK has to be loaded.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmconform.harness.bench.http.connect import Dialler
from llmconform.harness.bench.http.response import Reading
from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.core.exchange import Exchange, Request, Response
from llmconform.providers.http.policy import MAX_BODY_BYTES
from llmconform.providers.http.transport import HttpConnection, Prepared, Route, Transport


class LeanTransport(Transport):
    def _connection(self) -> HttpConnection:
        return _Connection(self.route)


class _Connection(HttpConnection):
    """Dials afresh for each of its few requests."""

    def __init__(self, route: Route) -> None:
        self._dialler = Dialler(route)

    @asynccontextmanager
    async def send(self, prepared: Prepared) -> AsyncIterator[Response]:
        link = await self._dialler.open()
        exchange, tape = Exchange(Request(prepared.url)), TimedBody(MAX_BODY_BYTES)
        link.listener = reading = _Following(Record(exchange, 0, 0, tape), tape)
        try:
            link.send(self._dialler.encode(prepared))
            while exchange.status is None:
                await reading.more()
            yield Response(exchange.status, exchange.headers, reading.reads())
        finally:
            link.listener = None
            link.close()
            reading.release()

    async def aclose(self) -> None:
        pass


class _Following(Reading):
    """Passes a reply on as it comes."""

    def __init__(self, record: Record, tape: TimedBody) -> None:
        super().__init__(record, tape)
        self._news = asyncio.Event()
        self.done.add_done_callback(self._note_end)

    def received(self, reads: list[bytes], moments: list[float], stamped: bool) -> bool:
        super().received(reads, moments, stamped)
        self._news.set()
        return False

    async def more(self) -> bool:
        """Waits for news. False once the reply has ended, and TransportError if it broke off."""
        if self.done.done():
            self.done.result()
            return False
        self._news.clear()
        await self._news.wait()
        return True

    async def reads(self) -> AsyncIterator[bytes]:
        body, given = self._tape.body, 0
        while len(body) > given or await self.more():
            data, given = bytes(body[given:]), len(body)
            if data:
                yield data

    def _note_end(self, done: asyncio.Future[None]) -> None:
        done.exception()  # or asyncio would log it, where nobody reads on
        self._news.set()
