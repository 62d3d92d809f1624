"""Faults in which requests are taken, and in what of them reaches the model."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches("responses")


def _sent(turn: Turn, key: str) -> list[Json]:
    return [as_dict(entry) for entry in as_list(turn.received.get(key))]


@FAULTS.at(Stage.ACCEPTED)
def responses_instructions_ignored(turn: Turn) -> None:
    """`instructions` never reaches the model."""
    if turn.received.get("instructions"):
        del turn.messages[0]


@FAULTS.at(Stage.ACCEPTED)
def responses_previous_ignored(turn: Turn) -> None:
    """`previous_response_id` is accepted and has no effect."""
    if turn.received.get("previous_response_id"):
        del turn.messages[:-1]


@FAULTS.at(Stage.ACCEPTED)
def responses_previous_forgets_calls(turn: Turn) -> None:
    """A stored response loses its calls, so their results are refused."""
    if turn.received.get("previous_response_id") and turn.calls_sent_back:
        raise ApiError("No tool call found for the output.", param="input")


@FAULTS.at(Stage.ACCEPTED)
def responses_message_needs_id(turn: Turn) -> None:
    """An assistant message in parts is refused unless it has an `id`."""
    for item in _sent(turn, "input"):
        in_parts = item.get("role") == "assistant" and isinstance(item.get("content"), list)
        if in_parts and "id" not in item:
            raise ApiError("An output message needs an id.", param="input")


@FAULTS.at(Stage.ACCEPTED)
def responses_reasoning_refused(turn: Turn) -> None:
    """A reasoning item that is sent back is refused."""
    if any(item.get("type") == "reasoning" for item in _sent(turn, "input")):
        raise ApiError("Unknown input item type: reasoning.", param="input")


@FAULTS.at(Stage.ACCEPTED)
def responses_count_omits_tools(turn: Turn) -> None:
    """A count of tokens leaves out the tools."""
    if turn.request.endpoint is turn.dialect.counting:
        turn.body.pop("tools", None)
