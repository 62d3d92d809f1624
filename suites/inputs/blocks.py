"""The blocks of the Messages API that Chat has no form for."""

from dataclasses import replace

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import NATIVE_TURN

CACHED: Json = {"cache_control": {"type": "ephemeral"}}


def cached(text: str) -> Json:
    return {"type": "text", "text": text} | CACHED


def with_cache_marks(request: Request) -> Request:
    """Marks the system prompt and the last message for caching, as agents do on every turn."""
    if request.endpoint is not Endpoint.MESSAGES:
        return request
    *earlier, last = request.params["messages"]
    changes = {"messages": [*earlier, last | {"content": _marked(last["content"])}]}
    if "system" in request.params:
        changes["system"] = _marked(request.params["system"])
    return replace(request, body=request.params | changes)


def _marked(content: str | list[Json]) -> list[Json]:
    return [cached(content)] if isinstance(content, str) else [*content[:-1], content[-1] | CACHED]


def use_block(id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result_block(id: str, content: str | list[Json]) -> Json:
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def native_turn(role: str, *blocks: Json) -> Json:
    """A message for `client.chat`, whose blocks are sent as they are."""
    return {"role": role, NATIVE_TURN: list(blocks)}
