"""The raw data that the event loop keeps while it sends, to be analyzed elsewhere."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Exchange, Read, Request
from llmconform.providers.http.policy import Inflater, oversize_error


@dataclass(slots=True)
class TimedBody:
    """A body and its arrival times, in a form that is quick to add to and to pickle."""

    limit: int  # in bytes, before or after decompression
    data: bytearray = field(default_factory=bytearray)
    ends: "array[int]" = field(default_factory=lambda: array("L", [0]))
    times: "array[float]" = field(default_factory=lambda: array("d"))

    def add_reads(self, ends: list[int], times: list[float]) -> None:
        """Adds the body's length after each read, and its time. Skips reads that added nothing."""
        if self.ends[-1] < ends[0] and len(set(ends)) == len(ends):
            self.ends.fromlist(ends)
            self.times.fromlist(times)
            return
        for end, at in zip(ends, times, strict=True):
            if end > self.ends[-1]:
                self.ends.append(end)
                self.times.append(at)

    def reads(self, encoding: str) -> Iterator[Read]:
        """Yields the reads, decompressed. Raises TransportError where that fails."""
        body, inflater, size = bytes(self.data), Inflater(encoding), 0
        for at, (start, end) in zip(self.times, pairwise(self.ends), strict=True):
            for data in inflater.feed(body[start:end]):
                if (size := size + len(data)) > self.limit:
                    raise oversize_error(self.limit)
                yield Read(at, data)
        inflater.end()


@dataclass(slots=True)
class Record:
    """One request and its raw reply. Times are readings of the sender's `perf_counter`."""

    exchange: Exchange  # if there is a `body`: in the vendor's protocol, and without its reads
    sent: float
    ended: float
    body: TimedBody | None = None  # None if no socket was used
    request_bytes: int = 0
    connecting: float = 0.0  # seconds spent waiting for a connection
    kernel_stamped: bool = False
    index: int = 0
    turn: int | None = None  # counted from 1, in a conversation
    ideal_cached: int | None = None  # the prompt tokens that a perfect cache would hold
    worker: int = 0
    due: float = 0.0  # when it should have been sent
    origin: float = 0.0  # when the stage began

    @property
    def size(self) -> int:
        """Returns the number of bytes sent and received."""
        return self.request_bytes + len(self.body.data if self.body else self.exchange.body)


class Unpacker:
    """Turns records into exchanges, for a provider whose bytes need no translating."""

    def translates(self, request: Request) -> bool:
        """Returns whether the reply to this request comes in a vendor's own protocol."""
        return False

    def exchange(self, record: Record) -> Exchange:
        """Returns the record decompressed and in OpenAI's protocol. Secrets are not yet masked."""
        if record.body is None:
            return record.exchange
        exchange = replace(record.exchange, reads=[])
        try:
            for read in record.body.reads(exchange.headers.get("content-encoding", "")):
                exchange.reads.append(read)
        except TransportError as error:
            exchange.failure = exchange.failure or error.failure
        return exchange


@dataclass
class ClientCost:
    """One worker's CPU time and lag in a stage, and whatever held it up."""

    cpu_seconds: float = 0.0
    cpu_share: float = 0.0  # of one core
    lag_ms: Counter[float] = field(default_factory=Counter)  # how often each lag was seen
    abandon_reason: str | None = None
    waited_for_analysis: bool = False
    out_of_files: bool = False
