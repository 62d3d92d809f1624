"""Builds what Chat's JSON cannot say, in an API's own form: fields, cache marks and blocks."""

from dataclasses import replace
from typing import Any

from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import NATIVE_TURN
from llmconform.suites.client import OMIT, Client
from llmconform.suites.inputs.prompts import FEW, HELLO

CACHED: Json = {"cache_control": {"type": "ephemeral"}}


def with_fields(request: Request, **fields: Any) -> Request:
    """Returns the request with these fields set in its body, or left out where they are `OMIT`."""
    body = request.params | fields
    return replace(request, body={name: value for name, value in body.items() if value is not OMIT})


def native_request(client: Client, **changes: Any) -> Request:
    """Returns a short valid request, with changes to its body as that goes on the wire."""
    return with_fields(client.capabilities.request(client.chat_body(HELLO, limit=FEW)), **changes)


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
    return with_fields(request, **changes)


def _marked(content: str | list[Json]) -> list[Json]:
    return [cached(content)] if isinstance(content, str) else [*content[:-1], content[-1] | CACHED]


def use_block(id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result_block(id: str, content: str | list[Json]) -> Json:
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def native_turn(role: str, *blocks: Json) -> Json:
    """Returns a message for `client.chat` whose blocks, or items, are sent as they are."""
    return {"role": role, NATIVE_TURN: list(blocks)}
