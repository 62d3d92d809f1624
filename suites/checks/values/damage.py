"""Says how a value that arrived differs from the one that was asked for."""

import json
import math
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.providers.core.jsonvalues import Json

# For text that is changed in more than its white space.
RULES_BY_KIND = {
    "escapes": "value.escapes",
    "delimiters": "value.delimiters",
    "unicode": "value.unicode",
    "file": "value.whole",
}
ALIKE = 0.6  # of the characters in common, for one text to be a damaged copy of another
MOST_GROWTH = 4  # as when each mark becomes an entity
CONTEXT = 16
MISSING: Any = object()


class Damage(NamedTuple):
    field: str
    rule: str
    description: str


def same(sent: Any, came: Any) -> bool:
    """Stricter than `==`, for which 1, 1.0 and true are one."""
    return came is not MISSING and written(sent) == written(came)


def written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def damages(kind: str, sent: Json, came: Json) -> list[Damage]:
    """The fields that came as a damaged copy. Something else altogether is the model's own."""
    found = []
    for field, value in sent.items():
        copy = came.get(field, MISSING)
        if not same(value, copy) and (rule := _rule(kind, value, copy, came)):
            found.append(Damage(field, rule, _described(value, copy)))
    return found


def _rule(kind: str, sent: Any, came: Any, beside: Json) -> str | None:
    if came is MISSING:
        return "value.whole" if beside else None
    if isinstance(sent, str) and isinstance(came, str):
        return _text_rule(kind, sent, came)
    if type(sent) in (int, float) and type(came) in (int, float):
        return "value.number" if _roughly_equal(sent, came) else None
    if isinstance(sent, dict) and isinstance(came, dict):
        return next((damage.rule for damage in damages(kind, sent, came)), None)
    if isinstance(sent, list) and isinstance(came, list):
        items, copies = ({str(at): item for at, item in enumerate(v)} for v in (sent, came))
        return _rule(kind, items, copies, beside)
    return "value.type"


def _roughly_equal(sent: float, came: float) -> bool:
    with suppress(OverflowError):
        return math.isclose(sent, came, rel_tol=0.01, abs_tol=0.001)
    return False


def _text_rule(kind: str, sent: str, came: str) -> str | None:
    if "".join(sent.split()) == "".join(came.split()):
        return "value.white-space"
    came = came[: MOST_GROWTH * len(sent) + CONTEXT]
    letters = "".join(filter(str.isalnum, sent))
    copied = (
        _lies_within(came, sent)
        or (letters and _lies_within(letters, came))
        # Little is left of a short text whose letters outside ASCII were escaped or garbled.
        or (kind == "unicode" and _ascii(sent) <= _ascii(came))
        or SequenceMatcher(None, sent, came).ratio() >= ALIKE
    )
    return RULES_BY_KIND.get(kind, "value.verbatim") if copied else None


def _lies_within(part: str, whole: str) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)


def _ascii(text: str) -> set[str]:
    return {character for character in text if character.isascii()}


def _described(sent: Any, came: Any) -> str:
    if came is MISSING:
        return f"{show(sent)} was left out"
    if not (isinstance(sent, str) and isinstance(came, str)):
        return f"{show(sent)} arrived as {show(came)}"
    alike = next(
        (at for at, pair in enumerate(zip(sent, came, strict=False)) if len({*pair}) > 1),
        min(len(sent), len(came)),
    )
    start = max(0, alike - CONTEXT)
    # As escapes, since the difference may not be visible.
    before, after = (json.dumps(text[start : alike + 2 * CONTEXT]) for text in (sent, came))
    return f"{before} arrived as {after}" + (f", at character {alike:,}" if start else "")
