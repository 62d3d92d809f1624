"""The blocks of the Messages API that Chat has no form for."""

from llmconform.providers.dialects.base import NATIVE_TURN
from llmconform.providers.jsonvalues import Json

CACHED: Json = {"cache_control": {"type": "ephemeral"}}


def cached(text: str) -> Json:
    return {"type": "text", "text": text} | CACHED


def use_block(id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result_block(id: str, content: str | list[Json]) -> Json:
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def native_turn(role: str, *blocks: Json) -> Json:
    """A message for `client.chat`, whose blocks are sent as they are."""
    return {"role": role, NATIVE_TURN: list(blocks)}
