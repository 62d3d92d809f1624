"""What each dialect must make of its own bytes. A reply is never translated to be judged."""

from abc import ABC, abstractmethod
from typing import ClassVar

from llmconform.harness.quoting import show
from llmconform.harness.reply.body import SNIFFED_BYTES, Body, error_in, error_message
from llmconform.harness.reply.output import Choice, Usage
from llmconform.harness.reply.stream import Event
from llmconform.harness.reply.types.shape import Mismatch
from llmconform.providers.core.jsonvalues import Json, parse_json


class Reader(ABC):
    """One for each reply. It reads what the server meant, and never raises.

    `Reply` keeps each answer, so a method is called once at most.
    """

    generates = True  # a model writes the reply
    converses = True  # and it is a turn in a conversation
    counts_cut_output = True  # if not, a reply that the limit cut may count no tokens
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
        """Where it departs from the types of the official SDK; once for each field."""

    @abstractmethod
    def hides_output(self, mismatch: Mismatch) -> bool:
        """Whether, with this field wrong, there is no telling what the model said."""

    @abstractmethod
    def ended(self) -> bool:
        """Whether a stream has its closing event."""

    def native_turn(self) -> list[Json]:
        """The items or blocks that a client sends back as history, if Chat cannot say them."""
        return []

    def error_event(self) -> Event | None:
        return next((e for e in self.body.events if e.name == "error" or error_in(e.json)), None)

    def error(self, event: Event | None) -> str | None:
        """The message of an HTTP error, or of one sent after a successful status, as in `event`."""
        body = self.body
        if event:
            return error_in(event.json) or error_message(event.json) or show(event.data)
        for line in body.stream.stray_lines:
            if line.field == "error":
                return error_message(parse_json(line.value)) or show(line.value)
            if message := error_in(parse_json(f"{line.field}:{line.value}")):
                return message
        if body.successful or body.status is None:
            return error_in(body.json)
        text = body.body[:SNIFFED_BYTES].decode(errors="replace").strip()
        return (
            error_in(body.json) or error_message(body.json) or text[:500] or f"HTTP {body.status}"
        )
