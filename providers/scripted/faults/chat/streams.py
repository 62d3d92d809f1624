"""Faults in the chunks of a stream."""

from llmconform.providers.dialects.chat.writer import DONE
from llmconform.providers.scripted.faults.chat import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches("chat")


@FAULTS.at(Stage.FRAMED)
def sse_done_missing(turn: Turn) -> None:
    """The stream closes with no `[DONE]`."""
    turn.frames = [frame for frame in turn.frames if frame.data != DONE]


@FAULTS.at(Stage.WRITTEN)
def stream_chunk_id_changes(turn: Turn) -> None:
    """Every chunk has an id of its own."""
    for number, chunk in enumerate(turn.chunks):
        chunk["id"] += str(number)


@FAULTS.at(Stage.WRITTEN)
def stream_created_changes(turn: Turn) -> None:
    """`created` is read from the clock for each chunk, as if ten took a second."""
    for number, chunk in enumerate(turn.chunks):
        chunk["created"] += number // 10


@FAULTS.at(Stage.WRITTEN)
def stream_finish_reason_empty_string(turn: Turn) -> None:
    """Unfinished chunks have an empty `finish_reason` in place of null."""
    for choice in parts.choices(turn):
        choice["finish_reason"] = choice.get("finish_reason") or ""


@FAULTS.at(Stage.WRITTEN)
def stream_finish_reason_key_omitted(turn: Turn) -> None:
    """Unfinished chunks leave `finish_reason` out."""
    for choice in parts.choices(turn):
        if not choice.get("finish_reason"):
            choice.pop("finish_reason", None)


@FAULTS.at(Stage.WRITTEN)
def stream_finish_reason_never_set(turn: Turn) -> None:
    """The stream ends while `finish_reason` is still null."""
    for choice in parts.choices(turn) if turn.is_stream else []:
        choice["finish_reason"] = None


@FAULTS.at(Stage.WRITTEN)
def stream_finish_reason_twice(turn: Turn) -> None:
    """A choice finishes with `tool_calls`, and then again with `stop`."""
    for position, chunk in reversed(list(enumerate(turn.chunks))):
        for choice in chunk["choices"]:
            if choice.get("finish_reason") == "tool_calls":
                again = chunk | {"choices": [choice | {"finish_reason": "stop"}]}
                turn.payloads.insert(position + 1, again)


@FAULTS.at(Stage.WRITTEN)
def stream_role_never_sent(turn: Turn) -> None:
    """No delta has a role."""
    for delta in parts.deltas(turn):
        delta.pop("role", None)


@FAULTS.at(Stage.WRITTEN)
def stream_role_repeated(turn: Turn) -> None:
    """Every delta has the role."""
    for delta in parts.deltas(turn):
        delta["role"] = "assistant"
