"""What the timed path keeps of a request: raw bytes and times, to be read off that path."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Read, Request
from llmconform.providers.http.compression import Inflater
from llmconform.providers.http.policy import oversize


@dataclass(slots=True)
class TimedBody:
    """A body and its arrival times, in a form that is quick to add to and to pickle."""

    limit: int  # in bytes, before or after decompression
    body: bytearray = field(default_factory=bytearray)
    ends: "array[int]" = field(default_factory=lambda: array("L", [0]))
    times: "array[float]" = field(default_factory=lambda: array("d"))

    def note(self, ends: list[int], times: list[float]) -> None:
        """Notes how long the body was after each of some reads, except those that added nothing."""
        if self.ends[-1] < ends[0] and len(set(ends)) == len(ends):
            self.ends.fromlist(ends)
            self.times.fromlist(times)
            return
        for end, at in zip(ends, times, strict=True):
            if end > self.ends[-1]:
                self.ends.append(end)
                self.times.append(at)

    def reads(self, encoding: str) -> Iterator[Read]:
        """Raises TransportError at the point where the body cannot be decompressed."""
        body, inflater, size = bytes(self.body), Inflater(encoding), 0
        for at, (start, end) in zip(self.times, pairwise(self.ends), strict=True):
            for data in inflater.feed(body[start:end]):
                if (size := size + len(data)) > self.limit:
                    raise oversize(self.limit)
                yield Read(at, data)
        inflater.end()


@dataclass(slots=True)
class Record:
    """Moments are on the sender's clock, whose reading at the stage's start is `origin`."""

    exchange: Exchange  # in the vendor's protocol, and without its reads, if there is a tape
    sent: float
    ended: float
    tape: TimedBody | None = None
    request_bytes: int = 0
    connecting: float = 0.0  # seconds spent waiting for a connection
    kernel_stamped: bool = False
    index: int = 0
    turn: int | None = None  # counted from 1, in a conversation
    ideal_cached: int | None = None
    worker: int = 0
    due: float = 0.0  # when it should have been sent
    origin: float = 0.0

    @property
    def size(self) -> int:
        """The bytes that went and came."""
        return self.request_bytes + len(self.tape.body if self.tape else self.exchange.body)

    def unpack(self) -> Exchange:
        """The exchange with its body decompressed into timed reads."""
        if self.tape is None:
            return self.exchange
        exchange = replace(self.exchange, reads=[])
        try:
            for read in self.tape.reads(exchange.headers.get("content-encoding", "")):
                exchange.reads.append(read)
        except TransportError as error:
            exchange.failure = exchange.failure or Failure(FailureKind(error.kind), str(error))
        return exchange


class Unpacker:
    """Makes exchanges of the records of a provider whose bytes need no translating."""

    def translates(self, request: Request) -> bool:
        """Whether the bytes that come are in a vendor's own protocol."""
        return False

    def exchange(self, record: Record) -> Exchange:
        """The record in OpenAI's protocol, secrets and all. This is off the timed path."""
        return record.unpack()
