"""Says how a value that arrived differs from the one that was asked for."""

import json
import math
from contextlib import suppress
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import Any, NamedTuple

from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.streams import is_subsequence

RULES_BY_KIND = {
    "white-space": "value.white-space",
    "escapes": "value.escapes",
    "delimiters": "value.delimiters",
    "unicode": "value.unicode",
    "file": "value.whole",
}
LEAST_SIMILARITY = 0.6  # of the characters in common, for one text to be a damaged copy of another
MOST_GROWTH = 4  # times a text's length, as when each mark becomes an entity
CONTEXT = 16  # characters that are quoted before a difference
MISSING: Any = object()


class Damage(NamedTuple):
    field: str
    rule: str
    description: str


def same(sent: Any, received: Any) -> bool:
    """Returns whether two values are the same JSON. For `==`, 1, 1.0 and true are one."""
    return received is not MISSING and canonical(sent) == canonical(received)


def canonical(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def rule_for(kind: str) -> str:
    return RULES_BY_KIND.get(kind, "value.verbatim")


def find_damage(kind: str, sent: Json, received: Json) -> list[Damage]:
    """Returns the fields that arrived as a damaged copy. Anything else is the model's own."""
    found = []
    for field, value in sent.items():
        copy = received.get(field, MISSING)
        if not same(value, copy) and (rule := _rule(kind, value, copy, received)):
            found.append(Damage(field, rule, _described(value, copy)))
    return found


def _rule(kind: str, sent: Any, received: Any, beside: Json) -> str | None:
    if received is MISSING:
        return "value.whole" if beside else None
    if isinstance(sent, str) and isinstance(received, str):
        return _text_rule(kind, sent, received)
    if type(sent) in (int, float) and type(received) in (int, float):
        return "value.number" if _roughly_equal(sent, received) else None
    if isinstance(sent, dict) and isinstance(received, dict):
        return next((damage.rule for damage in find_damage(kind, sent, received)), None)
    if isinstance(sent, list) and isinstance(received, list):
        items, copies = ({str(at): item for at, item in enumerate(v)} for v in (sent, received))
        return _rule(kind, items, copies, beside)
    return "value.type"


def _roughly_equal(sent: float, received: float) -> bool:
    with suppress(OverflowError):
        return math.isclose(sent, received, rel_tol=0.01, abs_tol=0.001)
    return False


def _text_rule(kind: str, sent: str, received: str) -> str | None:
    """Returns the rule that a changed text breaks, or None if it is no copy at all."""
    if "".join(sent.split()) == "".join(received.split()):
        return "value.white-space"
    received = received[: MOST_GROWTH * len(sent) + CONTEXT]
    letters = "".join(filter(str.isalnum, sent))
    copied = (
        is_subsequence(received, sent)
        or (letters and is_subsequence(letters, received))
        # Little is left of a short text whose letters outside ASCII were escaped or garbled.
        or (kind == "unicode" and _ascii(sent) <= _ascii(received))
        or SequenceMatcher(None, sent, received).ratio() >= LEAST_SIMILARITY
    )
    if not copied:
        return None
    return "value.verbatim" if kind == "white-space" else rule_for(kind)  # more than that changed


def _ascii(text: str) -> set[str]:
    return {character for character in text if character.isascii()}


def _described(sent: Any, received: Any) -> str:
    if received is MISSING:
        return f"{show(sent)} was left out"
    if not (isinstance(sent, str) and isinstance(received, str)):
        return f"{show(sent)} arrived as {show(received)}"
    common = len(commonprefix([sent, received]))  # noqa: RUF071
    start = max(0, common - CONTEXT)
    # As escapes, since the difference may not be visible.
    before, after = (json.dumps(text[start : common + 2 * CONTEXT]) for text in (sent, received))
    return f"{before} arrived as {after}" + (f", at character {common:,}" if start else "")
