"""Ways to write a reply that are odd but legal."""

from itertools import pairwise

from llmconform.providers.scripted.faults.chat import parts
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

MODES = Switches("chat")


@MODES.at(Stage.WRITTEN)
def extra_unknown_fields(turn: Turn) -> None:
    """Adds a vendor's field to every object."""
    for holder in [
        *turn.payloads,
        *parts.choices(turn),
        *parts.answers(turn),
        *parts.deltas(turn),
        *parts.usages(turn),
    ]:
        holder["x_vendor"] = {"region": "north"}


@MODES.at(Stage.WRITTEN)
def last_content_with_finish_reason(turn: Turn) -> None:
    """The last text of a stream shares its chunk with `finish_reason`."""
    for before, last in pairwise([chunk for chunk in turn.chunks if chunk["choices"]]):
        (speaking,), (ending,) = before["choices"], last["choices"]
        said = speaking.get("delta", {}).get("content")
        if said and ending["finish_reason"] and speaking["index"] == ending["index"]:
            speaking["finish_reason"] = ending["finish_reason"]
            turn.payloads.remove(last)


@MODES.at(Stage.WRITTEN)
def whole_tool_call_in_one_chunk(turn: Turn) -> None:
    """A streamed call arrives whole, in one delta."""
    opened, kept = {}, []
    for chunk in turn.payloads:
        match chunk.get("choices"):
            case [{"index": index, "delta": {"tool_calls": [{"id": _, "function": function}]}}]:
                opened[index] = function
            case [{"index": index, "delta": {"tool_calls": [{"function": function}]}}]:
                opened[index]["arguments"] += function["arguments"]
                continue
        kept.append(chunk)
    turn.payloads = kept
