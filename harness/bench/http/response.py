"""Follows one HTTP/1.1 reply as it arrives, doing no more than finding its end."""

import asyncio
from itertools import accumulate
from time import perf_counter

import httptools

from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.core.errors import TransportError
from llmconform.providers.http.policy import (
    MAX_HEAD_BYTES,
    cut_short,
    dropped,
    folded,
    not_http,
    oversize,
)


class Reading:
    """A link's listener, which fills in a record. The `on_` methods are the parser's callbacks."""

    def __init__(self, record: Record, tape: TimedBody) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.bytes_seen = 0
        self.keep_alive = False
        self.on_body = tape.body.extend
        self._record, self._exchange, self._tape = record, record.exchange, tape
        self._limit, self._is_chunked = MAX_HEAD_BYTES, False
        self._headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpResponseParser(self)

    def received(self, reads: list[bytes], moments: list[float], stamped: bool) -> bool:
        if self.done.done() and not self.done.cancelled():  # what came before a timeout is kept
            self.keep_alive = False
            return False
        record, tape, feed = self._record, self._tape, self._parser.feed_data
        record.kernel_stamped |= stamped
        self.bytes_seen += sum(map(len, reads))
        moments = _in_order(moments, record.ended, perf_counter())
        record.ended = moments[0]  # a head comes in a call of its own
        body = tape.body
        ends: list[int] = []
        try:
            for data in reads:
                feed(data)
                ends.append(len(body))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            ends.append(len(body))
            self._fail(not_http(str(error)))
        record.ended, sent = moments[-1], record.sent
        tape.note(ends, [at - sent for at in moments[: len(ends)]])
        if self.bytes_seen > self._limit:
            long_head = not_http("its headers did not end")
            self._fail(oversize(tape.limit) if self._exchange.status else long_head)
        return self._is_chunked and not self.done.done()

    def closed(self, error: OSError | None) -> None:
        headers, began = self._exchange.headers, self._exchange.status is not None
        framed = "content-length" in headers or "transfer-encoding" in headers
        if began and not (framed or error or self.done.done()):
            self.done.set_result(None)
        self._fail(cut_short() if self.bytes_seen else dropped())

    def release(self) -> None:
        """Frees the body now, and not when the collector finds the cycle through the parser."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.done.done():
            raise ValueError("a second reply to one request")
        self._headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._exchange.status, self._exchange.headers = status, folded(self._headers)
            self._exchange.head_at = self._record.ended - self._record.sent
            self._limit = self._tape.limit
            self._is_chunked = self._exchange.headers.get("transfer-encoding") == "chunked"

    def on_message_complete(self) -> None:
        if self._exchange.status is not None and not self.done.done():
            self.keep_alive = self._parser.should_keep_alive()
            self.done.set_result(None)

    def _fail(self, error: TransportError) -> None:
        self.keep_alive = False
        if not self.done.done():
            self.done.set_exception(error)


def _in_order(moments: list[float], earliest: float, latest: float) -> list[float]:
    """A step of the wall clock must move time neither back nor on."""
    if earliest <= moments[0] and moments[-1] <= latest and moments == sorted(moments):
        return moments
    return list(accumulate([min(at, latest) for at in moments], max, initial=earliest))[1:]
