"""The responses that our own providers keep in memory, for later requests to build on."""

import json
import threading
from typing import NamedTuple

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json

MAX_STORED_BYTES = 32 * 2**20


class _Entry(NamedTuple):
    text: bytes  # the JSON of its whole input and the response, which no caller can then change
    item_ids: list[str]


class ResponseStore:
    """Holds one provider's responses, and forgets the oldest first."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = self._free_bytes = max_bytes
        self._entries: dict[str, _Entry] = {}
        self._response_ids: dict[str, str] = {}  # from an output item's id to its response's
        self._lock = threading.Lock()

    def save(self, history: list[Json], response: Json) -> None:
        text = encode_json([history, response])
        if len(text) > self._max_bytes:
            return  # it would push out every other, and then itself
        name, item_ids = response["id"], [item["id"] for item in response["output"]]
        with self._lock:
            self._entries[name] = _Entry(text, item_ids)
            self._response_ids |= dict.fromkeys(item_ids, name)
            self._free_bytes -= len(text)
            while self._free_bytes < 0:
                oldest = self._entries.pop(next(iter(self._entries)))
                self._free_bytes += len(oldest.text)
                for item_id in oldest.item_ids:
                    del self._response_ids[item_id]

    def response(self, response_id: str) -> Json:
        if not (found := self._find(response_id)):
            raise ApiError(f"Response with id '{response_id}' not found.", status=404)
        return found[1]

    def with_history(self, body: Json) -> Json:
        """Returns a valid body with the history that it refers to filled in."""
        earlier = self._previous_items(body)
        items = [self._item(one["id"]) if is_reference(one) else one for one in input_items(body)]
        return body | {"input": earlier + items, "previous_response_id": None}

    def _previous_items(self, body: Json) -> list[Json]:
        if not (previous := body.get("previous_response_id")):
            return []
        if not (found := self._find(previous)):
            message = f"Previous response with id '{previous}' not found."
            code = "previous_response_not_found"
            raise ApiError(message, param="previous_response_id", code=code)
        return [*found[0], *found[1]["output"]]

    def _item(self, item_id: str) -> Json:
        if not (found := self._find(self._response_ids.get(item_id, ""))):
            raise ApiError(f"Item with id '{item_id}' not found.", status=404, param="input")
        output: list[Json] = found[1]["output"]
        return next(item for item in output if item["id"] == item_id)

    def _find(self, response_id: str) -> tuple[list[Json], Json] | None:
        entry = self._entries.get(response_id)
        return None if entry is None else tuple(json.loads(entry.text))


def input_items(body: Json) -> list[Json]:
    """Returns the input of a valid request as a list of items."""
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)
