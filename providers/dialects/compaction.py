"""Packs a conversation into the one item that `/responses/compact` returns, and unpacks it.

Nothing is summarised or encrypted. The item holds the conversation without its reasoning, so any
of our providers can read it, and none has to store it.
"""

import base64
from collections.abc import Iterator

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json, is_too_deep, load_json


def packed(items: list[Json]) -> str:
    kept = [item for item in items if item.get("type") != "reasoning"]
    return base64.b64encode(encode_json(kept)).decode()


def unpacked(items: list[Json]) -> Iterator[Json]:
    """Yields the items, with what each compaction holds in its place. That is not yet validated."""
    for item in items:
        if item.get("type") != "compaction":
            yield item
            continue
        try:
            inner = load_json(base64.b64decode(item["encrypted_content"], validate=True).decode())
        except ValueError:
            inner = None
        if not isinstance(inner, list) or is_too_deep(inner):
            message = "The content of a compaction item was not made by this server."
            raise ApiError(message, param="input", code="invalid_encrypted_content")
        yield from inner
