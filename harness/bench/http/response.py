"""Follows one HTTP/1.1 reply as it arrives, doing no more than finding its end."""

import asyncio
from time import perf_counter

import httptools

from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.errors import TransportError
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
        record, tape, now = self._record, self._tape, perf_counter()
        body, ends, times, feed = tape.body, tape.ends, tape.times, self._parser.feed_data
        record.kernel_stamped |= stamped
        self.bytes_seen += sum(map(len, reads))
        for data, at in zip(reads, moments, strict=True):
            if at > record.ended:  # a step of the wall clock must move time neither back nor on
                record.ended = at if at < now else now
            try:
                feed(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._fail(not_http(str(error)))
            if len(body) > ends[-1]:
                ends.append(len(body))
                times.append(record.ended - record.sent)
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
