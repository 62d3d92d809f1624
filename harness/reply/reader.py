"""Defines what the reader of each API provides. A reply is never translated to be judged."""

from abc import ABC, abstractmethod
from typing import ClassVar

from llmconform.harness.quoting import show
from llmconform.harness.reply.body import SNIFFED_BYTES, Body, Event, error_in, error_message
from llmconform.harness.reply.output import Choice, Usage
from llmconform.harness.reply.types.shape import Mismatch
from llmconform.providers.core.jsonvalues import Json, parse_json

MAX_ERROR_CHARACTERS = 500  # of a body that is not JSON


class Reader(ABC):
    """Reads one reply as the server meant it, and never raises.

    `Reply` caches each result, so a method is called once at most.
    """

    generates = True  # a model writes the reply
    converses = True  # the reply is a turn in a conversation
    counts_cut_output = True  # if not, a reply that the limit cut may count no tokens
    output_fields: ClassVar[tuple[str, ...]]  # with one mistyped, the output cannot be known
    terms: ClassVar[dict[str, str]] = {}  # its own words for Chat's, where they differ

    def __init__(self, body: Body) -> None:
        self.body = body

    @abstractmethod
    def choices(self) -> list[Choice]: ...

    @abstractmethod
    def usage(self) -> Usage | None: ...

    @abstractmethod
    def reply_id(self) -> str | None: ...

    @abstractmethod
    def mismatches(self) -> list[Mismatch]:
        """Returns where the reply departs from the official SDK's types, once for each field."""

    @abstractmethod
    def ended(self) -> bool:
        """Returns whether a stream has its closing event."""

    def native_turn(self) -> list[Json]:
        """Returns the items or blocks to send back as history, if Chat's form cannot hold them."""
        return []

    def error_event(self) -> Event | None:
        return next((e for e in self.body.events if e.name == "error" or error_in(e.json)), None)

    def error(self, event: Event | None) -> str | None:
        """Returns the message of the error event, if there is one, or of any other error."""
        body = self.body
        if event:
            return error_in(event.json) or error_message(event.json) or show(event.data)
        for line in body.stream.unknown_lines:
            if line.field == "error":
                return error_message(parse_json(line.value)) or show(line.value)
            if message := error_in(parse_json(f"{line.field}:{line.value}")):
                return message
        if body.successful or body.status is None:
            return error_in(body.json)
        text = body.body[:SNIFFED_BYTES].decode(errors="replace").strip()
        message = error_in(body.json) or error_message(body.json) or text[:MAX_ERROR_CHARACTERS]
        return message or f"HTTP {body.status}"
