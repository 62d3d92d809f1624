"""Behaviour of the Messages API that is odd but legal."""

from llmconform.providers.scripted.faults.messages.parts import (
    blocks_received,
    events,
    usages,
)
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.prompt import text_of
from llmconform.providers.scripted.turn import Turn

MODES = Switches("messages")


@MODES.at(Stage.WRITTEN)
def prompt_cache(turn: Turn) -> None:
    """Writes a system prompt to a cache under `cache_control`, and later reads it from there."""
    marked = any("cache_control" in block for block in blocks_received(turn))
    if not (marked and usages(turn) and turn.messages[0]["role"] == "system"):
        return
    system = text_of(turn.messages[0])
    key, size = tokens.digest(system), tokens.count(system)
    count = "cache_read" if key in turn.server.cached_prompts else "cache_creation"
    turn.server.cached_prompts.add(key)
    for usage in usages(turn):
        usage.update({"input_tokens": turn.prompt_tokens - size, f"{count}_input_tokens": size})


@MODES.at(Stage.WRITTEN)
def ping_events(turn: Turn) -> None:
    """Sends a `ping` before every event."""
    if turn.is_stream:
        turn.payloads[:] = [one for event in turn.chunks for one in ({"type": "ping"}, event)]


@MODES.at(Stage.WRITTEN)
def input_counted_only_at_start(turn: Turn) -> None:
    """`message_delta` has `output_tokens` and no other count."""
    for event in events(turn, "message_delta"):
        event["usage"] = {"output_tokens": event["usage"]["output_tokens"]}
