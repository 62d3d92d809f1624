"""The tolerant reading of an Exchange. Nothing here raises, whatever the server sent."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply.embeddings import decode_vector
from llmconform.harness.reply.output import Call, Choice, assemble
from llmconform.harness.reply.request import Asked
from llmconform.harness.reply.stream import MAX_EVENTS, Event, Stream, read_stream
from llmconform.harness.results import Place
from llmconform.harness.sdk.type_check import Mismatch, find_mismatches
from llmconform.providers.exchange import Endpoint, Exchange, FailureKind
from llmconform.providers.jsonvalues import (
    Json,
    as_dict,
    as_int,
    as_list,
    as_str,
    parse_json,
)

SSE_LINE = re.compile(rb"(?:\A(?:\xef\xbb\xbf)?|[\r\n])(?:data|event)?:")
JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")
SNIFFED_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    reasoning_tokens: int | None
    raw: Json
    place: Place


class Reply:
    """Reads on demand. It knows common deviations, so that one fault does not cause twenty."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.request = exchange.request
        self.status = exchange.status
        self.asked = Asked(exchange.request)
        self.endpoint = self.asked.endpoint
        self.successful = self.status is not None and 200 <= self.status < 300

    # The body

    @cached_property
    def body(self) -> bytes:
        return self.exchange.body

    @property
    def media_type(self) -> str | None:
        label = self.exchange.headers.get("content-type")
        return None if label is None else as_str(label).partition(";")[0].strip().lower()

    @cached_property
    def json(self) -> Any:
        """A plain body's value; None for a stream, or for what is not JSON."""
        return (
            parse_json(self.body.decode(errors="replace")) if JSON_START.match(self.body) else None
        )

    @cached_property
    def streamed(self) -> bool:
        """Whether an event stream came, whatever was asked for and however it is labelled."""
        if self.json is not None:
            return False
        promised = self.successful and self.media_type == "text/event-stream"
        return promised or bool(SSE_LINE.search(self.body, 0, SNIFFED_BYTES))

    @cached_property
    def stream(self) -> Stream:
        return read_stream(self.exchange.reads) if self.streamed else Stream()

    @property
    def events(self) -> list[Event]:
        return self.stream.events

    @cached_property
    def bodies(self) -> list[tuple[int | None, Json]]:
        """Each JSON object that is not an error, with its event number if it was streamed."""
        values = [(e.number, e.json) for e in self.events if e.name != "error"]
        return [
            (number, value)
            for number, value in (values if self.streamed else [(None, self.json)])
            if isinstance(value, dict) and _error_in(value) is None
        ]

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        """Where those objects depart from the types of the official SDK; once for each field."""
        return find_mismatches(self.request, self.bodies)

    # What it says

    @cached_property
    def choices(self) -> list[Choice]:
        key = "delta" if self.streamed else "message"
        lone = bool(self.asked.params) and self.asked.choice_count == 1
        return assemble(
            self.bodies, "" if self.endpoint is Endpoint.COMPLETIONS else key, lone=lone
        )

    @property
    def text(self) -> str:
        return self.choices[0].text if self.choices else ""

    @property
    def calls(self) -> list[Call]:
        return self.choices[0].calls if self.choices else []

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None

    @cached_property
    def usage(self) -> Usage | None:
        """The last that was sent."""
        for number, body in reversed(self.bodies):
            if counts := as_dict(body.get("usage")):
                return _usage(counts, Place(number, "usage"))
            if counts := as_dict(as_dict(body.get("x_groq")).get("usage")):
                return _usage(counts, Place(number, "x_groq.usage"))
        return None

    @property
    def data(self) -> list[Json]:
        """The entries of a list of embeddings or models."""
        return [as_dict(entry) for entry in as_list(as_dict(self.json).get("data"))]

    @cached_property
    def vectors(self) -> list[list[float]]:
        """In the order sent. One that cannot be read is empty."""
        return [decode_vector(entry.get("embedding")) for entry in self.data]

    # When it came

    @cached_property
    def output_times(self) -> list[float]:
        """When each event with text, reasoning or a call fragment arrived."""
        pieces = (piece for choice in self.choices for piece in choice.pieces)
        return self._times({piece.event for piece in pieces if piece.answers or piece.reasoning})

    @cached_property
    def first_answer_at(self) -> float | None:
        """When the first output other than reasoning arrived."""
        firsts = {next((p.event for p in c.pieces if p.answers), None) for c in self.choices}
        return next(iter(self._times(firsts)), None)

    def _times(self, numbers: set[int | None]) -> list[float]:
        return [e.at for e in self.events if e.number in numbers and e.at is not None]

    # How it ended

    @cached_property
    def error_event(self) -> Event | None:
        return next((e for e in self.events if e.name == "error" or _error_in(e.json)), None)

    @cached_property
    def error(self) -> str | None:
        """The message of an HTTP error, or of one sent after a successful status."""
        if event := self.error_event:
            return _error_in(event.json) or _message(event.json) or show(event.data)
        for line in self.stream.stray_lines:
            if line.field == "error":
                return _message(parse_json(line.value)) or show(line.value)
            if message := _error_in(parse_json(f"{line.field}:{line.value}")):
                return message
        if self.successful or self.status is None:
            return _error_in(self.json)
        text = self.body[:SNIFFED_BYTES].decode(errors="replace").strip()
        return _error_in(self.json) or _message(self.json) or text[:500] or f"HTTP {self.status}"

    @property
    def hung_up(self) -> bool:
        failure = self.exchange.failure
        return failure is not None and failure.kind is FailureKind.HUNG_UP

    @cached_property
    def stopped_short(self) -> bool:
        """True when a stream has neither `[DONE]` nor a finish reason for every choice."""
        finished = self.choices and all(choice.finishes for choice in self.choices)
        return self.streamed and not (finished or any(event.done for event in self.events))

    @cached_property
    def problem(self) -> str | None:
        """What came instead of an answer, if the request was not served."""
        failure = None if self.hung_up else self.exchange.failure
        if self.status is None:
            return f"no reply: {failure.message}" if failure else "no reply"
        if not self.successful:
            return f"HTTP {self.status}: {self.error}"
        if self.error is not None:
            return f"an error after HTTP {self.status}: {self.error}"
        if failure:
            return f"a reply that broke off: {failure.message}"
        if self.stream.overflowed:
            return f"a stream of more than {MAX_EVENTS:,} events"
        if self.stopped_short and not self.hung_up:
            return f"a stream that stopped unfinished after event {len(self.events)}"
        return None

    @property
    def served(self) -> bool:
        return self.problem is None

    @cached_property
    def legible(self) -> bool:
        """True when no part of what came was lost to bad JSON or bad framing."""
        if not self.streamed:
            return isinstance(self.json, dict)
        readable = all(isinstance(event.json, dict) or event.done for event in self.events)
        return readable and not self.stream.stray_lines

    @property
    def whole(self) -> bool:
        """True when it was served, read to the end and understood, so its sum can be judged."""
        return self.served and self.legible and not self.hung_up and self.stream.torn is None


def _error_in(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    if error := value.get("error"):
        return _message(error) or show(error)
    return (_message(value) or show(value)) if value.get("object") == "error" else None


def _message(error: object) -> str:
    fields = as_dict(error)
    return as_str(fields.get("message") or fields.get("detail") or error)


def _usage(counts: Json, place: Place) -> Usage:
    return Usage(
        prompt_tokens=as_int(counts.get("prompt_tokens")),
        completion_tokens=as_int(counts.get("completion_tokens")),
        total_tokens=as_int(counts.get("total_tokens")),
        reasoning_tokens=as_int(
            as_dict(counts.get("completion_tokens_details")).get("reasoning_tokens")
        ),
        raw=counts,
        place=place,
    )
