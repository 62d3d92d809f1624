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

# How much is recorded of a reply that is passed on as it arrives.
KEPT_BYTES = 8 * 2**20
KEPT_READS = 2**16
TRUNCATED = Failure(FailureKind.HUNG_UP, "only the beginning of this long reply was kept")


class Translator(ABC):
    """Translates one reply. It does no I/O and never raises, whatever the bytes."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.failure: Failure | None = None  # set when a stream turns out to be broken

    @abstractmethod
    def whole(self, native: Exchange) -> tuple[int, bytes]:
        """Returns the status and body for a reply that is not a stream, errors included."""

    def feed(self, data: bytes) -> bytes:
        """Returns the events that the next bytes of a stream complete."""
        raise NotImplementedError

    def end(self) -> bytes:
        """Returns the bytes to send once the vendor's stream has ended."""
        return b""

    def is_stream(self, native: Exchange) -> bool:
        return self.request.streamed and native.status == 200

    def headers(self, native: Exchange) -> dict[str, str]:
        body_headers = ("content-length", "content-encoding", "transfer-encoding")
        kept = {name: value for name, value in native.headers.items() if name not in body_headers}
        return kept | (STREAM_HEADERS if self.is_stream(native) else JSON_HEADERS)


def translate_exchange(translator: Translator, native: Exchange) -> Exchange:
    """Returns `native` translated. Each event keeps the time of the read that completed it."""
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


async def translate_response(
    translator: Translator, request: Request, response: Response, sent: float
) -> Response:
    """Translates, as it arrives, the vendor's `response` to a native `request` sent at `sent`."""
    native = Exchange(request, response.status, response.headers, resent=response.resent)
    native.head_at = time.perf_counter() - sent
    native.started = time.time() - native.head_at
    reads = record_reads(response.reads, native, sent, whole=not translator.is_stream(native))
    if translator.is_stream(native):
        events = _translate_stream(translator, reads)
        return Response(200, translator.headers(native), events, native, native.resent)
    with suppress(TransportError):  # it is in `native`, and `as_response` raises it again
        async for _ in reads:
            pass
    return as_response(translate_exchange(translator, native))


def as_response(exchange: Exchange) -> Response:
    """Returns a finished exchange in the form of a reply that is still arriving."""

    async def reads() -> AsyncIterator[bytes]:
        for read in exchange.reads:
            yield read.data
        _raise_if_failed(exchange.failure)

    if exchange.status is None:
        _raise_if_failed(exchange.failure)
    status = exchange.status or 0
    return Response(status, exchange.headers, reads(), exchange.native, exchange.resent)


async def record_reads(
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
                native.failure = TRUNCATED
                if not native.reads:
                    native.reads.append(Read(time.perf_counter() - sent, data[:KEPT_BYTES]))
            yield data
    except TransportError as error:
        native.failure = error.failure
        raise


async def _translate_stream(
    translator: Translator, reads: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    async for data in reads:
        if events := translator.feed(data):
            yield events
        _raise_if_failed(translator.failure)
    if events := translator.end():
        yield events
    _raise_if_failed(translator.failure)


def _raise_if_failed(failure: Failure | None) -> None:
    if failure:
        raise TransportError(failure.kind, failure.message)
