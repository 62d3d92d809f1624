"""Faults in how a stream parts its calls from one another."""

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.faults.edits import drop_fields, items_at, values_at
from llmconform.providers.scripted.faults.turn import Stage, Turn, fault
from llmconform.providers.scripted.model.output import TokenKind


def _later(calls: list[Json]) -> list[Json]:
    """Returns the copies of every call but the first."""
    return [call for call in calls if call["id"] != calls[0]["id"]]


@fault(Stage.WRITTEN)
def tools_later_calls_unnamed(turn: Turn) -> None:
    """In a stream, the calls after the first lose their id and their name."""
    fragments = items_at(values_at(items_at(turn.chunks, "choices"), "delta"), "tool_calls")
    later = [fragment for fragment in fragments if fragment.get("index")]
    drop_fields([*later, *values_at(later, "function")], "id", "name")

    blocks = values_at(turn.chunks, "content_block")
    drop_fields(_later([block for block in blocks if block["type"] == "tool_use"]), "id", "name")

    items = values_at(turn.chunks, "item") + items_at(values_at(turn.chunks, "response"), "output")
    drop_fields(_later([item for item in items if "call_id" in item]), "call_id", "name")


@fault(Stage.DECODED)
def tools_calls_joined(turn: Turn) -> None:
    """A stream opens only the first call, and sends it the arguments of them all."""
    for output in turn.outputs if turn.request.streamed else []:
        names = [at for at, piece in enumerate(output.pieces) if piece.kind is TokenKind.NAME]
        output.pieces = [piece for at, piece in enumerate(output.pieces) if at not in names[1:]]


@fault(Stage.WRITTEN, api="messages")
def tools_call_in_pieces(turn: Turn) -> None:
    """Each fragment of a streamed call gets a block of its own, with the same id and no name."""
    events: list[Json] = []
    block: Json = {}
    added, has_fragment = 0, False
    for event in turn.chunks:
        if event["type"] == "content_block_start":
            block, has_fragment = event["content_block"], False
        if "index" in event:
            is_fragment = bool(event.get("delta", {}).get("partial_json"))
            if is_fragment and has_fragment:
                events.append({"type": "content_block_stop", "index": event["index"] + added})
                added += 1
                start = {"type": "content_block_start", "index": event["index"] + added}
                events.append(start | {"content_block": block | {"name": ""}})
            has_fragment |= is_fragment
            event["index"] += added
        events.append(event)
    turn.payloads = events or turn.payloads
