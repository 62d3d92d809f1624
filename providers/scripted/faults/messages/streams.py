"""Faults in the events of a stream."""

import re

from llmconform.providers.core.jsonvalues import parse_json
from llmconform.providers.dialects.chat.writer import DONE
from llmconform.providers.scripted.faults.messages.parts import blocks, deltas, drop, events, starts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import TimedWrite, Turn

FAULTS = Switches("messages")


@FAULTS.at(Stage.FRAMED)
def sse_event_names_missing(turn: Turn) -> None:
    """Events have data lines but no event lines."""
    for frame in turn.frames:
        frame.data = re.sub(rb"\Aevent: .*\n", b"", frame.data)


@FAULTS.at(Stage.FRAMED)
def sse_done_after_message_stop(turn: Turn) -> None:
    """A stream ends with Chat's `[DONE]`."""
    if turn.is_stream:
        turn.frames.append(TimedWrite(0, DONE))


@FAULTS.at(Stage.WRITTEN)
def stream_start_missing(turn: Turn) -> None:
    """There is no `message_start`."""
    drop(turn, events(turn, "message_start"))


@FAULTS.at(Stage.WRITTEN)
def stream_start_twice(turn: Turn) -> None:
    """`message_start` is sent twice."""
    turn.payloads[:0] = events(turn, "message_start")


@FAULTS.at(Stage.WRITTEN)
def stream_start_without_type_role(turn: Turn) -> None:
    """The message in `message_start` has no `type` and no `role`."""
    for message in starts(turn):
        del message["type"], message["role"]


@FAULTS.at(Stage.WRITTEN)
def stream_start_without_usage(turn: Turn) -> None:
    """The message in `message_start` has no `usage`."""
    for message in starts(turn):
        del message["usage"]


@FAULTS.at(Stage.WRITTEN)
def stream_start_counts_nothing(turn: Turn) -> None:
    """`message_start` counts no input, which only `message_delta` reports."""
    for message in starts(turn):
        message["usage"] = {"input_tokens": 0, "output_tokens": 0}


@FAULTS.at(Stage.WRITTEN)
def stream_delta_without_usage(turn: Turn) -> None:
    """`message_delta` has no `usage`."""
    for event in events(turn, "message_delta"):
        del event["usage"]


@FAULTS.at(Stage.WRITTEN)
def stream_message_delta_missing(turn: Turn) -> None:
    """There is no `message_delta`, and so no stop reason."""
    drop(turn, events(turn, "message_delta"))


@FAULTS.at(Stage.WRITTEN)
def stream_message_stop_missing(turn: Turn) -> None:
    """There is no `message_stop`."""
    drop(turn, events(turn, "message_stop"))


@FAULTS.at(Stage.WRITTEN)
def stream_block_index_gap(turn: Turn) -> None:
    """The indexes of blocks skip a number before the last block."""
    last = len(events(turn, "content_block_start")) - 1
    for event in turn.chunks:
        if event.get("index") == last:
            event["index"] += 1


@FAULTS.at(Stage.WRITTEN)
def stream_block_start_missing(turn: Turn) -> None:
    """A text block has deltas and a stop, but no start."""
    started = events(turn, "content_block_start")
    drop(turn, [event for event in started if event["content_block"]["type"] == "text"])


@FAULTS.at(Stage.WRITTEN)
def stream_block_stop_missing(turn: Turn) -> None:
    """No block is ever stopped."""
    drop(turn, events(turn, "content_block_stop"))


@FAULTS.at(Stage.WRITTEN)
def stream_block_starts_without_text(turn: Turn) -> None:
    """A text block starts with its `type` alone."""
    for block in blocks(turn, "text") if turn.is_stream else []:
        del block["text"]


@FAULTS.at(Stage.WRITTEN)
def stream_delta_wrong_block_type(turn: Turn) -> None:
    """The last fragment of thinking is sent inside the block that follows."""
    for fragment in deltas(turn, "thinking_delta")[-1:]:
        for following in events(turn, "content_block_start")[fragment["index"] + 1 :][:1]:
            drop(turn, [fragment])
            moved = fragment | {"index": following["index"]}
            turn.payloads.insert(turn.payloads.index(following) + 1, moved)


@FAULTS.at(Stage.WRITTEN)
def stream_empty_text_block(turn: Turn) -> None:
    """An empty text block is opened and closed ahead of a call."""
    if not (turn.is_stream and blocks(turn, "tool_use")):
        return
    for event in turn.chunks:
        if "index" in event:
            event["index"] += 1
    turn.payloads[1:1] = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_stop", "index": 0},
    ]


@FAULTS.at(Stage.WRITTEN)
def tools_input_dropped(turn: Turn) -> None:
    """A call's block opens and closes with no `input_json_delta`."""
    drop(turn, deltas(turn, "input_json_delta"))


@FAULTS.at(Stage.WRITTEN)
def tools_input_in_start(turn: Turn) -> None:
    """A call's whole input is in the start of its block, and no delta follows."""
    fragments = deltas(turn, "input_json_delta")
    for start in events(turn, "content_block_start"):
        own = [e["delta"]["partial_json"] for e in fragments if e["index"] == start["index"]]
        if own:
            start["content_block"]["input"] = parse_json("".join(own)) or {}
    drop(turn, fragments)
