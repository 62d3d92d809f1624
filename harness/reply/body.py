"""A reply as HTTP, JSON and events, before any dialect gives it a meaning."""

import re
from functools import cached_property
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply.request import Asked
from llmconform.harness.reply.stream import Event, Stream, read_stream
from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Exchange, FailureKind
from llmconform.providers.core.jsonvalues import Json, as_dict, as_str, parse_json

SSE_LINE = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*(?:data|event)?:|[\r\n](?:data|event):")
PAGE_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")  # whose styles and scripts may look like SSE
JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")
SNIFFED_BYTES = 2**16


class Body:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.request = exchange.request
        self.status = exchange.status
        self.dialect = dialect_of(exchange.request)
        self.asked = Asked(exchange.request)
        self.endpoint = self.asked.endpoint
        self.successful = self.status is not None and 200 <= self.status < 300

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
        if PAGE_START.match(self.body):
            return False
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
            if isinstance(value, dict) and error_in(value) is None
        ]

    @property
    def hung_up(self) -> bool:
        failure = self.exchange.failure
        return failure is not None and failure.kind is FailureKind.HUNG_UP

    @cached_property
    def legible(self) -> bool:
        """True when no part of what came was lost to bad JSON or bad framing."""
        if not self.streamed:
            return isinstance(self.json, dict)
        readable = all(isinstance(event.json, dict) or event.done for event in self.events)
        return readable and not self.stream.stray_lines


def error_in(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    if error := value.get("error"):
        return error_message(error) or show(error)
    return (error_message(value) or show(value)) if value.get("object") == "error" else None


def error_message(error: object) -> str:
    fields = as_dict(error)
    return as_str(fields.get("message") or fields.get("detail") or error)
