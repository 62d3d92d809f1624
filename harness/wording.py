"""Words the parts of messages and reports: figures, lists, quoted values and faults in JSON."""

import json
import math
import re
import time
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from llmconform.providers.core.jsonvalues import load_json

NOTHING = "–"
QUOTED_LENGTH = 80  # characters
QUOTED_ITEMS = 6  # of a list or an object
UNFINISHED_TOKEN = re.compile(r"|t(ru?)?|f(a(ls?)?)?|n(ul?)?|[-.]|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}")


class Ratio(NamedTuple):
    part: int
    whole: int


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def share(part: float) -> str:
    """Formats a share of successes, rounded down so that only all of them are 100%."""
    return "100%" if part >= 1 else percent(math.floor(part * 1000 + 1e-6) / 1000)


def number(value: float | None) -> str:
    """Formats a number to about three significant figures."""
    if value is None:
        return NOTHING
    if 0 < abs(value) < 1:
        return f"{value:#.2g}"
    decimals = 0 if abs(value) >= 99.95 or value == 0 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def moment(unix_time: float | None) -> str:
    """Formats a time in UTC, to the second."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(unix_time)) if unix_time else NOTHING


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def in_words(names: Sequence[str], most: int | None = None) -> str:
    """Returns a list such as `a, b and c`, or `a, b and 5 more` if it has over `most` names."""
    if most and len(names) > most + 1:
        return listed(names, most)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def slug(name: str) -> str:
    """Returns a form of `name` that is safe in any URL or file name, and unique to it."""
    import hashlib  # which loads OpenSSL, needlessly for a process that only judges

    plain = re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:60]
    if name and plain == name:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{plain}-{digest}".lstrip("-")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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
