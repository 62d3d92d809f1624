"""Reads and quotes JSON values that may be of any type, size or depth."""

import json
import re
from itertools import islice
from typing import Any, NoReturn

import orjson

Json = dict[str, Any]
QUOTED_LENGTH = 80
QUOTED_ITEMS = 6
UNFINISHED_TOKEN = re.compile(r"|t(ru?)?|f(a(ls?)?)?|n(ul?)?|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}")


def load_json(text: str) -> Any:
    """Raises ValueError, saying why, unless `text` is one JSON value. NaN is not JSON."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass  # orjson also refuses half a surrogate pair, which JSON's grammar allows
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def parse_json(text: str) -> Any:
    """The value, or None if `text` is not JSON."""
    try:
        return load_json(text)
    except ValueError:
        return None


def json_problem(text: str) -> str | None:
    """Why `text` is not JSON, with the part at fault, or None if it is."""
    try:
        load_json(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            return "it is empty"
        if _ran_out(error):
            return f"it stops short after {show(text[-QUOTED_LENGTH:])}"
        cause = error.msg.removesuffix(" at").partition(" (")[0]
        return f"{cause[0].lower()}{cause[1:]} at {show(text[error.pos :])}"
    except ValueError as error:
        return str(error)
    return None


def stops_short(text: str) -> bool:
    """Whether `text` is the beginning of a JSON value, and no more."""
    try:
        load_json(text)
    except ValueError as error:
        return isinstance(error, json.JSONDecodeError) and bool(text.strip()) and _ran_out(error)
    return False


def _ran_out(error: json.JSONDecodeError) -> bool:
    if error.msg == "Extra data" and not error.doc[error.pos - 1].isdigit():
        return False
    return bool(UNFINISHED_TOKEN.fullmatch(error.doc, error.pos)) or "Unterminated" in error.msg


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


def show(value: object) -> str:
    """`value` as JSON for a message, cut short where it is long or deep."""
    return clip(_sketch(value, depth=3), QUOTED_LENGTH + 2)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _sketch(value: object, depth: int) -> str:
    if isinstance(value, str):
        return json.dumps(value[: QUOTED_LENGTH + 1], ensure_ascii=False)
    if not isinstance(value, dict | list):
        return json.dumps(value, default=str)
    items = list(islice(value, QUOTED_ITEMS if depth else 0))
    parts = [_sketch(item, depth - 1) for item in items]
    if isinstance(value, dict):
        parts = [f"{_sketch(key, 0)}: {_sketch(value[key], depth - 1)}" for key in items]
    inside = ", ".join(parts + ["..."] * (len(value) > len(items)))
    return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"
