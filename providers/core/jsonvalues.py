"""Reads JSON values that may be of any type, size or depth."""

import json
import re
from typing import Any, NoReturn
from urllib.parse import unquote

import orjson

Json = dict[str, Any]

# Copying, masking and writing a value take up to four of Python's 1,000 stack frames a level.
MAX_DEPTH = 100  # levels of objects and arrays
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
# What code raises when it reads JSON of an unexpected shape.
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# orjson rounds an integer that does not fit 64 bits. With a lone first digit, the search is faster.
_LONG_NUMBER = re.compile("[0-9][0-9]{18}")


def is_too_deep(value: object, limit: int = MAX_DEPTH) -> bool:
    """Returns whether objects and arrays are nested in `value` more than `limit` levels deep."""
    level: list[Any] = [value] if isinstance(value, (dict, list)) else []
    for _ in range(limit):
        level = [
            member
            for container in level
            for member in (container.values() if isinstance(container, dict) else container)
            if isinstance(member, (dict, list))
        ]
        if not level:
            return False
    return True


def load_json(text: str) -> Any:
    """Returns the one JSON value in `text`, or raises ValueError saying why. NaN is not JSON."""
    try:
        if not _LONG_NUMBER.search(text):
            return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass  # orjson also refuses half a surrogate pair, which JSON's grammar allows
    try:
        return json.loads(text, parse_constant=refuse_constant)
    except RecursionError:
        raise ValueError(f"it is {TOO_DEEP}") from None


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def parse_json(text: str) -> Any:
    """Returns the value, or None if `text` is not JSON."""
    try:
        return load_json(text)
    except ValueError:
        return None


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_str(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_int(value: object) -> int | None:
    return value if type(value) is int else None


def as_float(value: object) -> float | None:
    if type(value) is float:
        return value
    return float(value) if type(value) is int and value.bit_length() < 1024 else None


def follow_reference(document: Any, reference: str) -> Any:
    """Returns the target of a `$ref` such as `#/$defs/name`, or raises LookupError."""
    if reference != "#" and not reference.startswith("#/"):
        raise LookupError(reference)
    target = document
    for step in unquote(reference).split("/")[1:]:
        members = {str(at): item for at, item in enumerate(as_list(target))} or as_dict(target)
        target = members[step.replace("~1", "/").replace("~0", "~")]
    return target
