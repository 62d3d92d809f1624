"""Follows one HTTP/1.1 reply as it arrives, doing no more than finding its end."""

import asyncio

import httptools

from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers.errors import TransportError
from llmconform.providers.exchange import FailureKind

MAX_HEAD_BYTES = 2**18


class Reading:
    """A link's listener, which fills in a record. The `on_` methods are the parser's callbacks."""

    def __init__(self, record: Record, tape: TimedBody) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.bytes_seen = 0
        self.keep_alive = False
        self.on_body = tape.body.extend
        self._record, self._exchange, self._tape = record, record.exchange, tape
        self._limit = MAX_HEAD_BYTES
        self._parser = httptools.HttpResponseParser(self)

    def received(self, data: bytes, at: float, stamped: bool) -> None:
        if self.done.done():
            self.keep_alive = False
            return
        record, tape = self._record, self._tape
        if at > record.ended:  # a step of the wall clock must not turn time back
            record.ended = at
        record.kernel_stamped |= stamped
        self.bytes_seen += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(TransportError(FailureKind.CUT, f"the reply is not HTTP/1.1 ({error})"))
        if len(tape.body) > tape.ends[-1]:
            tape.ends.append(len(tape.body))
            tape.times.append(record.ended - record.sent)
        if self.bytes_seen > self._limit:
            long_head = TransportError(FailureKind.OVERSIZE, "the reply's headers did not end")
            self._fail(tape.oversize() if self._exchange.status else long_head)

    def closed(self, error: OSError | None) -> None:
        headers, began = self._exchange.headers, self._exchange.status is not None
        framed = "content-length" in headers or "transfer-encoding" in headers
        if began and not (framed or error or self.done.done()):
            self.done.set_result(None)
        how = f"broke ({error.strerror or error})" if error else "closed"
        when = "before the reply ended" if began else "without a reply"
        self._fail(TransportError(FailureKind.CUT, f"the connection {how} {when}"))

    def release(self) -> None:
        """Frees the body now, and not when the collector finds the cycle through the parser."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.done.done():
            raise ValueError("a second reply to one request")
        self._exchange.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        headers = self._exchange.headers
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
        headers[key] = f"{headers[key]}, {text}" if key in headers else text

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._exchange.status = status
            self._exchange.head_at = self._record.ended - self._record.sent
            self._limit = self._tape.limit

    def on_message_complete(self) -> None:
        if self._exchange.status is not None:
            self.keep_alive = self._parser.should_keep_alive()
            self.done.set_result(None)

    def _fail(self, error: TransportError) -> None:
        self.keep_alive = False
        if not self.done.done():
            self.done.set_exception(error)
