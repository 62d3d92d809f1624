"""The parts of a written response and its events, for switches to edit."""

from collections.abc import Callable

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.turn import Turn, found, listed


def responses(turn: Turn) -> list[Json]:
    """The body, or each copy of the response in a stream."""
    bodies = [body for body in turn.payloads if body.get("object") == "response"]
    return bodies + found(turn.chunks, "response")


def items(turn: Turn, *kinds: str) -> list[Json]:
    """Every copy of each item, or of those of these types."""
    copies = found(turn.chunks, "item") + listed(responses(turn), "output")
    return [item for item in copies if item["type"] in kinds or not kinds]


def events(turn: Turn, ending: str) -> list[Json]:
    return [event for event in turn.chunks if event["type"].endswith(ending)]


def drop_events(turn: Turn, unwanted: Callable[[str], bool]) -> None:
    """By their type, and without leaving a gap in the numbers."""
    if turn.is_stream:
        turn.payloads = [event for event in turn.payloads if not unwanted(event["type"])]
        renumber(turn)


def renumber(turn: Turn) -> None:
    for number, event in enumerate(turn.chunks):
        event["sequence_number"] = number
