"""The parts of a Messages request and of its written reply, for switches to edit."""

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.providers.scripted.turn import Turn, found, listed


def events(turn: Turn, kind: str) -> list[Json]:
    return [event for event in turn.chunks if event["type"] == kind]


def drop(turn: Turn, unwanted: list[Json]) -> None:
    dropped = set(map(id, unwanted))
    turn.payloads[:] = [payload for payload in turn.payloads if id(payload) not in dropped]


def plain_messages(turn: Turn) -> list[Json]:
    return [payload for payload in turn.payloads if payload.get("type") == "message"]


def starts(turn: Turn) -> list[Json]:
    """The message in `message_start`."""
    return found(events(turn, "message_start"), "message")


def endings(turn: Turn) -> list[Json]:
    """What holds the stop reason."""
    return plain_messages(turn) + found(events(turn, "message_delta"), "delta")


def usages(turn: Turn) -> list[Json]:
    return found(turn.payloads + starts(turn), "usage")


def blocks(turn: Turn, kind: str) -> list[Json]:
    """Whole blocks, or their heads in a stream."""
    every = listed(plain_messages(turn), "content") + found(turn.chunks, "content_block")
    return [block for block in every if block["type"] == kind]


def deltas(turn: Turn, kind: str) -> list[Json]:
    """The events that carry one."""
    return [e for e in events(turn, "content_block_delta") if e["delta"]["type"] == kind]


def turns_received(turn: Turn) -> list[Json]:
    return [as_dict(message) for message in as_list(turn.received.get("messages"))]


def blocks_received(turn: Turn) -> list[Json]:
    contents = [turn.received.get("system"), *(m.get("content") for m in turns_received(turn))]
    return [as_dict(block) for content in contents for block in as_list(content)]
