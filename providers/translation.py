"""Turns a vendor's reply into OpenAI's, by the same code whether it is arriving or recorded."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import (
    JSON_HEADERS,
    STREAM_HEADERS,
    Exchange,
    Failure,
    FailureKind,
    Read,
    Request,
    Response,
)
from llmconform.providers.http.policy import check_size

KEPT_BYTES = 8 * 2**20  # of a reply that is passed on as it arrives
KEPT_READS = 2**16
ONLY_BEGINNING = Failure(FailureKind.HUNG_UP, "only the beginning of this long reply was kept")


class Translator(ABC):
    """Translates one reply. It does no I/O and never raises, whatever the bytes."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.failure: Failure | None = None  # set when a stream turns out to be broken

    @abstractmethod
    def whole(self, native: Exchange) -> tuple[int, bytes]:
        """The status and body for a reply that is not a stream, errors included."""

    def feed(self, data: bytes) -> bytes:
        """The events that the next bytes of a stream complete."""
        raise NotImplementedError

    def end(self) -> bytes:
        """What follows when the stream has ended."""
        return b""

    def is_stream(self, native: Exchange) -> bool:
        return self.request.streamed and native.status == 200

    def headers(self, native: Exchange) -> dict[str, str]:
        about_the_body = ("content-length", "content-encoding", "transfer-encoding")
        kept = {name: value for name, value in native.headers.items() if name not in about_the_body}
        return kept | (STREAM_HEADERS if self.is_stream(native) else JSON_HEADERS)


def translated(translator: Translator, native: Exchange) -> Exchange:
    """The OpenAI exchange for `native`. Each event keeps the time of the read that completed it."""
    exchange = replace(native, request=translator.request, headers={}, reads=[], native=native)
    if native.status is None:
        return exchange
    exchange.headers = translator.headers(native)
    last_at = native.reads[-1].at if native.reads else native.head_at
    if translator.is_stream(native):
        reads = [Read(at, translator.feed(data)) for at, data in native.reads]
        reads.append(Read(last_at, b"" if native.failure else translator.end()))
        exchange.reads = [read for read in reads if read.data]
        exchange.failure = translator.failure or native.failure
    elif not native.failure:
        exchange.status, body = translator.whole(native)
        exchange.reads = [Read(last_at, body)]
    return exchange


async def translating(
    translator: Translator, request: Request, response: Response, sent: float
) -> Response:
    """The OpenAI reply for the vendor's `response` to the native `request`, sent at `sent`."""
    head_at = time.perf_counter() - sent
    native = Exchange(
        request, response.status, response.headers, started=time.time() - head_at, head_at=head_at
    )
    native.resent = response.resent
    reads = recorded(response.reads, native, sent, whole=not translator.is_stream(native))
    if translator.is_stream(native):
        return Response(
            200, translator.headers(native), _streamed(translator, reads), native, native.resent
        )
    with suppress(TransportError):  # it is in `native`, and `played` raises it again
        async for _ in reads:
            pass
    return played(translated(translator, native))


def played(exchange: Exchange) -> Response:
    """A finished exchange as a reply that is arriving."""

    async def reads() -> AsyncIterator[bytes]:
        for read in exchange.reads:
            yield read.data
        _raise(exchange.failure)

    if exchange.status is None:
        _raise(exchange.failure)
    return Response(
        exchange.status or 0, exchange.headers, reads(), exchange.native, exchange.resent
    )


async def recorded(
    reads: AsyncIterator[bytes], native: Exchange, sent: float, *, whole: bool = True
) -> AsyncIterator[bytes]:
    """Passes `reads` on, and adds them to `native`.

    A reply that is too long fails if it is needed `whole`. Otherwise only its beginning is added.
    """
    size = sum(len(read.data) for read in native.reads)
    try:
        async for data in reads:
            size += len(data)
            if whole or (size <= KEPT_BYTES and len(native.reads) < KEPT_READS):
                native.reads.append(Read(time.perf_counter() - sent, data))
                check_size(size, len(native.reads))
            elif not native.failure:
                native.failure = ONLY_BEGINNING
                if not native.reads:
                    native.reads.append(Read(time.perf_counter() - sent, data[:KEPT_BYTES]))
            yield data
    except TransportError as error:
        native.failure = Failure(FailureKind(error.kind), str(error))
        raise


async def _streamed(translator: Translator, reads: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for data in reads:
        if events := translator.feed(data):
            yield events
        _raise(translator.failure)
    if events := translator.end():
        yield events
    _raise(translator.failure)


def _raise(failure: Failure | None) -> None:
    if failure:
        raise TransportError(failure.kind, failure.message)
