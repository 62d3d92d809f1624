"""Ways to write a response, or to refuse a request, that are odd but legal."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import as_list
from llmconform.providers.dialects.chat.writer import DONE
from llmconform.providers.dialects.store import is_reference
from llmconform.providers.scripted.faults.responses import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import TimedWrite, Turn

MODES = Switches("responses")


@MODES.at(Stage.FRAMED)
def responses_done_trailer(turn: Turn) -> None:
    """A stream ends with `[DONE]`, as Open Responses asks."""
    if turn.is_stream:
        turn.frames.append(TimedWrite(0, DONE))


@MODES.at(Stage.WRITTEN)
def responses_arguments_without_deltas(turn: Turn) -> None:
    """The arguments of a streamed call come only in the events that close it."""
    parts.drop_events(turn, lambda kind: kind == "response.function_call_arguments.delta")


@MODES.at(Stage.WRITTEN)
def responses_unknown_events(turn: Turn) -> None:
    """Adds a vendor's own event to a stream, and its own field to every object."""
    for holder in [*turn.payloads, *parts.responses(turn), *parts.items(turn)]:
        holder["x_vendor"] = {"region": "north"}
    if turn.is_stream:
        turn.payloads.insert(2, {"type": "vendor.queue_position", "position": 0})
        parts.renumber(turn)


@MODES.at(Stage.ACCEPTED)
def responses_stateless(turn: Turn) -> None:
    """Stores nothing, and cleanly refuses a request that refers to a stored response."""
    referring = [item for item in as_list(turn.received.get("input")) if is_reference(item)]
    if referring or turn.received.get("previous_response_id"):
        raise ApiError.unsupported("input" if referring else "previous_response_id")
