"""The parts of a written Chat reply, for switches to edit."""

from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.turn import Turn, found, listed


def choices(turn: Turn) -> list[Json]:
    """Every choice of every payload."""
    return listed(turn.payloads, "choices")


def deltas(turn: Turn) -> list[Json]:
    return found(choices(turn), "delta")


def answers(turn: Turn) -> list[Json]:
    """The messages of a reply that is not streamed."""
    return found(choices(turn), "message")


def fragments(turn: Turn) -> list[Json]:
    """The tool-call fragments of a stream."""
    return listed(deltas(turn), "tool_calls")


def calls(turn: Turn) -> list[Json]:
    """Whole tool calls, or the fragments that open them."""
    return [one for one in fragments(turn) if "id" in one] + listed(answers(turn), "tool_calls")


def usages(turn: Turn) -> list[Json]:
    return found(turn.payloads, "usage")


def entries(turn: Turn, endpoint: Endpoint) -> list[Json]:
    """The embeddings or the models listed."""
    return listed(turn.payloads, "data") if turn.request.endpoint is endpoint else []
