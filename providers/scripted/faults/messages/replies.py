"""Faults in what a message, a token count or an error says."""

import json
import re

from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.scripted.faults.messages.modes import prompt_cache
from llmconform.providers.scripted.faults.messages.parts import (
    blocks,
    blocks_received,
    endings,
    usages,
)
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches("messages")
CHAT_WORDS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


@FAULTS.at(Stage.WRITTEN)
def count_error_in_200(turn: Turn) -> None:
    """`count_tokens` is not served, and says so with status 200."""
    if turn.request.endpoint is Endpoint.COUNT_TOKENS:
        turn.status, turn.payloads = 200, [{"error": "This route is not served."}]


@FAULTS.at(Stage.RECEIVED)
def count_omits_system_and_tools(turn: Turn) -> None:
    """`count_tokens` counts the messages alone."""
    if turn.request.endpoint is Endpoint.COUNT_TOKENS:
        turn.received.pop("system", None)
        turn.received.pop("tools", None)


@FAULTS.at(Stage.WRITTEN)
def count_of_characters(turn: Turn) -> None:
    """`count_tokens` gives the length of the request in characters."""
    if turn.request.endpoint is Endpoint.COUNT_TOKENS and turn.status == 200:
        turn.payloads = [{"input_tokens": len(turn.request.encode())}]


@FAULTS.at(Stage.WRITTEN)
def errors_openai_envelope(turn: Turn) -> None:
    """An error comes in OpenAI's envelope, with a meaningless type."""
    if turn.status >= 400:
        error = {"type": "None", "param": "None", "code": str(turn.status)}
        turn.payloads = [{"error": turn.payloads[0].get("error", {}) | error}]


@FAULTS.at(Stage.WRITTEN)
def stop_reason_in_chat_words(turn: Turn) -> None:
    """`stop_reason` is Chat's `finish_reason`, untranslated."""
    for ending in endings(turn):
        ending["stop_reason"] = CHAT_WORDS.get(ending["stop_reason"], ending["stop_reason"])


@FAULTS.at(Stage.WRITTEN)
def stop_sequence_as_end_turn(turn: Turn) -> None:
    """A reply that a stop sequence ended stops with `end_turn`."""
    for ending in endings(turn):
        if ending["stop_reason"] == "stop_sequence":
            ending.update(stop_reason="end_turn", stop_sequence=None)


@FAULTS.at(Stage.WRITTEN)
def thinking_unsigned(turn: Turn) -> None:
    """A plain reply's thinking block has no `signature`."""
    for block in [] if turn.is_stream else blocks(turn, "thinking"):
        del block["signature"]


@FAULTS.at(Stage.WRITTEN)
def tools_stop_reason_end_turn(turn: Turn) -> None:
    """A streamed turn with a call stops with `end_turn`."""
    for ending in endings(turn):
        if turn.is_stream and ending["stop_reason"] == "tool_use":
            ending["stop_reason"] = "end_turn"


@FAULTS.at(Stage.WRITTEN)
def tools_input_as_string(turn: Turn) -> None:
    """A call's `input` is a string of JSON, as Chat's `arguments` are."""
    for block in blocks(turn, "tool_use"):
        block["input"] = "" if turn.is_stream else json.dumps(block["input"])


def _take_any_id(turn: Turn) -> None:
    for block in blocks_received(turn):
        for key in block.keys() & {"id", "tool_use_id"}:
            block[key] = re.sub(r"[.:]", "_", str(block[key]))


@FAULTS.at(Stage.WRITTEN, also={Stage.RECEIVED: _take_any_id})
def tools_id_from_template(turn: Turn) -> None:
    """A call has the id that the model's template gave it, with a dot and a colon."""
    for number, block in enumerate(blocks(turn, "tool_use")):
        block["id"] = f"functions.{block['name']}:{len(turn.calls_sent_back) + number}"


@FAULTS.at(Stage.WRITTEN)
def tools_id_restarts_each_turn(turn: Turn) -> None:
    """Calls are numbered from zero in each reply."""
    for number, block in enumerate(blocks(turn, "tool_use")):
        block["id"] = f"toolu_{number}"


@FAULTS.at(Stage.WRITTEN)
def usage_cache_counted_twice(turn: Turn) -> None:
    """`input_tokens` is the whole prompt, and the two cache counts add up to it again."""
    prompt_cache(turn)
    for usage in usages(turn):
        usage["input_tokens"] = turn.prompt_tokens
        usage["cache_creation_input_tokens"] = turn.prompt_tokens - usage["cache_read_input_tokens"]


@FAULTS.at(Stage.WRITTEN)
def usage_input_includes_cached(turn: Turn) -> None:
    """`input_tokens` includes the tokens read from the cache, as Chat's `prompt_tokens` do."""
    prompt_cache(turn)
    for usage in usages(turn):
        usage.update(input_tokens=turn.prompt_tokens, cache_creation_input_tokens=0)
