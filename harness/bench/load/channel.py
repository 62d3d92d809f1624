"""How a benchmark's requests travel: over lean HTTP, or into a provider in this process."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from time import perf_counter, time

from llmconform.harness.bench.http.connect import Dialler
from llmconform.harness.bench.http.pool import Pool
from llmconform.harness.bench.http.transport import LeanTransport
from llmconform.harness.bench.load.deadlines import Deadlines
from llmconform.harness.bench.load.record import Record, TimedBody, Unpacker
from llmconform.harness.sending.tokens import output_limit
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import ApiError, TransportError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Request
from llmconform.providers.http.policy import MAX_BODY_BYTES, timed_out
from llmconform.providers.provider import Provider
from llmconform.providers.registry import create_provider
from llmconform.providers.remote import RemoteProvider

# Hundreds of replies are in memory at once, so each gets what its token limit could need.
BASE_BYTES, BYTES_PER_TOKEN = 2**20, 2**11

HUNG_UP = Failure(FailureKind.HUNG_UP, "the client hung up")

Send = Callable[[], Awaitable[Record]]  # to be called once


class Channel(Unpacker):
    """Serves providers in this process, which need no connections."""

    is_remote = False  # if not, the provider's own work cannot be told from the client's lag
    may_translate = False

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.name = provider.transport

    def ready(
        self, request: Request, headers: dict[str, str] | None = None, patience: float = inf
    ) -> Send:
        """Does all that can be done before the clock starts. After `patience` it hangs up."""
        return partial(self._send_in_process, request, patience)

    async def warm(self, connections: int, rate: float | None) -> None:
        """Opens connections ahead of need, and keeps some spare for `rate`."""

    async def cool(self) -> None:
        """Closes every connection."""

    async def _send_in_process(self, request: Request, patience: float) -> Record:
        sent = perf_counter()
        exchange = await self.provider.send(
            request, until=lambda _: perf_counter() - sent > patience
        )
        return Record(exchange, sent, perf_counter())


class HttpChannel(Channel):
    """HTTP/1.1 with a connection for each request in flight. It follows no redirect."""

    provider: RemoteProvider
    is_remote = True

    def __init__(self, provider: RemoteProvider) -> None:
        super().__init__(provider)
        self.name = "lean HTTP/1.1"
        kind = type(provider)
        self.may_translate = (
            kind.translator is not RemoteProvider.translator
            or kind.translate is not RemoteProvider.translate
        )
        self._dialler = Dialler(provider.route)
        self._pool = Pool(self._dialler)
        self._deadlines = Deadlines()

    def ready(
        self, request: Request, headers: dict[str, str] | None = None, patience: float = inf
    ) -> Send:
        request = self.provider.with_extra_body(request)
        try:
            prepared = self.provider.prepare(request)
        except ApiError:  # the adapter refuses it, and `send` records that without a network
            return super().ready(request)
        prepared.headers.update(headers or {})
        wire = self._dialler.encode(prepared)
        needed = BASE_BYTES + BYTES_PER_TOKEN * (output_limit(request) or 0)
        tape = TimedBody(min(MAX_BODY_BYTES, needed))
        record = Record(Exchange(request), 0, 0, tape, len(wire))
        return partial(self._send, wire, record, tape, patience)

    async def warm(self, connections: int, rate: float | None) -> None:
        await self._pool.warm(connections, rate)

    async def cool(self) -> None:
        await self._pool.close()

    def translates(self, request: Request) -> bool:
        return self.provider.translator(request) is not None

    def exchange(self, record: Record) -> Exchange:
        if record.tape is None:
            return record.exchange
        native = record.unpack()
        return self.provider.translate(native.request, native)

    async def _send(self, wire: bytes, record: Record, tape: TimedBody, patience: float) -> Record:
        timeout = self.provider.config.timeout
        record.exchange.started = time()
        record.sent = record.ended = perf_counter()
        try:
            async with asyncio.timeout(None) as limit:
                self._deadlines.add(limit, min(timeout, patience))
                try:
                    await self._pool.exchange(wire, record, tape)
                finally:
                    self._deadlines.drop(limit)
            return record
        except TransportError as error:
            failure = Failure(FailureKind(error.kind), str(error))
        except TimeoutError:
            failure = HUNG_UP if patience < timeout else timed_out(record.exchange, timeout)
        record.exchange.failure, record.ended = failure, perf_counter()
        return record


def channel_for(provider: Provider) -> Channel:
    return HttpChannel(provider) if isinstance(provider, RemoteProvider) else Channel(provider)


def lean_provider(config: ProviderConfig) -> Provider:
    """One whose own requests travel as its load will."""
    provider = create_provider(config)
    if isinstance(provider, RemoteProvider):
        provider.use_transport(LeanTransport(provider.route))
    return provider
