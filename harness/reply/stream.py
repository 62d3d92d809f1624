"""Reads a body as an event stream, recovering the payloads that bad framing would lose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmconform.providers.core.exchange import Read
from llmconform.providers.core.jsonvalues import parse_json
from llmconform.providers.http import sse

DONE = "[DONE]"
FIELDS = ("data", "event", "id", "retry")
MAX_EVENTS = 1_000_000  # twice what a body of the largest size holds, if its events are chunks
FEED_BYTES = 2**16


@dataclass(slots=True)
class Event:
    number: int  # counted from 1
    at: float | None
    data: str
    json: Any  # None when the data is not JSON
    name: str = "message"

    @property
    def done(self) -> bool:
        return self.json is None and self.data.strip() == DONE


@dataclass(slots=True)
class Stream:
    events: list[Event] = field(default_factory=list)
    other_lines: list[sse.Line] = field(default_factory=list)
    glued: int | None = None  # the first event that no blank line parted from the one before
    unclosed: bool = False  # the last event is whole, but no blank line follows it
    torn: str | None = None  # the start of an event in which the bytes stopped
    overflowed: bool = False  # there were more than MAX_EVENTS, and the rest were not read

    @property
    def stray_lines(self) -> list[sse.Line]:
        """Those with a field name that SSE does not have, which every client skips."""
        return [line for line in self.other_lines if line.field not in FIELDS]

    def add(self, framed: sse.RawEvent, at: float | None) -> None:
        value = None if framed.data == DONE else parse_json(framed.data)
        if value is None and (payloads := _glued_payloads(framed.data)):
            self.glued = self.glued or len(self.events) + 2
            for data in payloads:
                self.add(sse.RawEvent(data, framed.name), at)
        else:
            self.events.append(Event(len(self.events) + 1, at, framed.data, value, framed.name))


def read_stream(reads: Sequence[Read]) -> Stream:
    parser = sse.Parser()
    stream = Stream(other_lines=parser.other_lines)
    for at, data in _bounded(reads):
        for framed in parser.feed(data):
            stream.add(framed, at)
        if len(stream.events) > MAX_EVENTS:
            stream.overflowed = True
            return stream
    ended_lines = len(stream.other_lines)
    last = parser.close()
    if not last and stream.other_lines[ended_lines:] and _begins_a_field(stream.other_lines[-1]):
        stream.torn = stream.other_lines.pop().field
    if last:
        stream.add(last, reads[-1].at)
        if stream.events[-1].json is None and not stream.events[-1].done:
            stream.torn = stream.events.pop().data
        else:
            stream.unclosed = True
    return stream


def _begins_a_field(line: sse.Line) -> bool:
    return any(name.startswith(line.field) for name in FIELDS)


def _bounded(reads: Sequence[Read]) -> Iterator[tuple[float | None, bytes]]:
    for at, data in reads:
        for start in range(0, len(data), FEED_BYTES):
            yield at, data[start : start + FEED_BYTES]


def _glued_payloads(data: str) -> list[str]:
    """The lines of `data`, if they are payloads of their own and not one value spread out."""
    first, newline, _ = data.partition("\n")
    if newline and (isinstance(parse_json(first), dict) or first == DONE):
        return data.split("\n", MAX_EVENTS)[:MAX_EVENTS]
    return []
