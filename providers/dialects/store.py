"""The responses that our own providers keep in memory, for later requests to build on."""

import json
import threading
from typing import NamedTuple

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json

MOST_BYTES = 32 * 2**20


class _Kept(NamedTuple):
    text: bytes  # the JSON of its whole input and the response, which no caller can then change
    item_ids: list[str]


class ResponseStore:
    """Holds one provider's responses, and forgets the oldest first."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = self._room = most_bytes
        self._kept: dict[str, _Kept] = {}
        self._holders: dict[str, str] = {}  # from an output item's id to its response's
        self._lock = threading.Lock()

    def keep(self, history: list[Json], response: Json) -> None:
        kept = _Kept(encode_json([history, response]), [item["id"] for item in response["output"]])
        if len(kept.text) > self._most_bytes:
            return  # it would push out every other, and then itself
        name: str = response["id"]
        with self._lock:
            self._kept[name] = kept
            self._holders |= dict.fromkeys(kept.item_ids, name)
            self._room -= len(kept.text)
            while self._room < 0:
                oldest = self._kept.pop(next(iter(self._kept)))
                self._room += len(oldest.text)
                for item_id in oldest.item_ids:
                    del self._holders[item_id]

    def response(self, response_id: str) -> Json:
        if not (found := self._find(response_id)):
            raise ApiError(f"Response with id '{response_id}' not found.", status=404)
        return found[1]

    def history(self, body: Json) -> list[Json]:
        """The whole input of a valid request, with what it only refers to filled in."""
        given = body.get("input") or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [
            *self._before(body),
            *(self._item(i["id"]) if is_reference(i) else i for i in items),
        ]

    def _before(self, body: Json) -> list[Json]:
        if not (previous := body.get("previous_response_id")):
            return []
        if not (found := self._find(previous)):
            message = f"Previous response with id '{previous}' not found."
            raise ApiError(
                message, param="previous_response_id", code="previous_response_not_found"
            )
        return [*found[0], *found[1]["output"]]

    def _item(self, item_id: str) -> Json:
        if not (found := self._find(self._holders.get(item_id, ""))):
            raise ApiError(f"Item with id '{item_id}' not found.", status=404, param="input")
        output: list[Json] = found[1]["output"]
        return next(item for item in output if item["id"] == item_id)

    def _find(self, response_id: str) -> tuple[list[Json], Json] | None:
        kept = self._kept.get(response_id)
        return None if kept is None else tuple(json.loads(kept.text))


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)
