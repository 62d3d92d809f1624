"""Quotes values of any size or depth in a message, and says why a text is not JSON."""

import json
import re
from itertools import islice

from llmconform.providers.core.jsonvalues import load_json

QUOTED_LENGTH = 80  # characters
QUOTED_ITEMS = 6  # of a list or an object
UNFINISHED_TOKEN = re.compile(r"|t(ru?)?|f(a(ls?)?)?|n(ul?)?|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}")


def json_problem(text: str) -> str | None:
    """Returns why `text` is not JSON, with the part at fault, or None if it is JSON."""
    try:
        load_json(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            return "it is empty"
        if _is_at_end(error):
            return f"it stops short after {show(text[-QUOTED_LENGTH:])}"
        cause = error.msg.removesuffix(" at").partition(" (")[0]
        return f"{cause[0].lower()}{cause[1:]} at {show(text[error.pos :])}"
    except ValueError as error:
        return str(error)
    return None


def stops_short(text: str) -> bool:
    """Returns whether `text` is the beginning of a JSON value, and no more."""
    try:
        load_json(text)
    except ValueError as error:
        return isinstance(error, json.JSONDecodeError) and bool(text.strip()) and _is_at_end(error)
    return False


def _is_at_end(error: json.JSONDecodeError) -> bool:
    if error.msg == "Extra data" and not error.doc[error.pos - 1].isdigit():
        return False
    return bool(UNFINISHED_TOKEN.fullmatch(error.doc, error.pos)) or "Unterminated" in error.msg


def show(value: object) -> str:
    """Returns `value` as JSON for a message, cut short where it is long or deep."""
    return clip(_abridged(value, depth=3), QUOTED_LENGTH + 2)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _abridged(value: object, depth: int) -> str:
    if isinstance(value, str):
        return json.dumps(value[: QUOTED_LENGTH + 1], ensure_ascii=False)
    if not isinstance(value, dict | list):
        return json.dumps(value, default=str)
    items = list(islice(value, QUOTED_ITEMS if depth else 0))
    parts = [_abridged(item, depth - 1) for item in items]
    if isinstance(value, dict):
        parts = [f"{_abridged(key, 0)}: {_abridged(value[key], depth - 1)}" for key in items]
    inside = ", ".join(parts + ["..."] * (len(value) > len(items)))
    return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"
