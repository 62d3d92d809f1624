"""Finds and edits the objects of a request or a reply, for the faults of every API."""

from typing import Any

from llmconform.providers.core.jsonvalues import Json


def values_at(objects: list[Json], key: str) -> list[Any]:
    """Returns each object's value at `key`, unless it is missing or null."""
    return [one[key] for one in objects if one.get(key) is not None]


def items_at(objects: list[Json], key: str) -> list[Json]:
    """Returns the items of each object's list at `key`, as one list."""
    return [item for items in values_at(objects, key) for item in items]


def set_fields(objects: list[Json], **fields: Any) -> None:
    for one in objects:
        one.update(fields)


def drop_fields(objects: list[Json], *keys: str) -> None:
    for one in objects:
        for key in keys:
            one.pop(key, None)
