"""Finds where two JSON values differ, and words that as a breach."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llmconform.harness.results import NOWHERE, Place
from llmconform.harness.rules.core.checks import LEAD_IN_CHARACTERS, quote_start
from llmconform.harness.rules.core.registry import Breach, Breaches, Change
from llmconform.harness.wording import QUOTED_LENGTH, show

NOTHING: Any = object()  # on the side that lacks the value
MAX_DEPTH = 64  # levels of nesting
MAX_FIELDS_SHOWN = 3


class Difference(NamedTuple):
    field: str  # the name that a waiver knows it by
    path: str
    sent: Any
    arrived: Any


def differences(field: str, path: str, sent: Any, arrived: Any) -> Iterator[Difference]:
    """Yields the innermost values that differ. Key order, and 1 against 1.0, do not count."""
    shallow = path.count(".") + path.count("[") < MAX_DEPTH
    are_lists = isinstance(sent, list) and isinstance(arrived, list)
    if shallow and isinstance(sent, dict) and isinstance(arrived, dict):
        for key in sent | arrived:
            pair = sent.get(key, NOTHING), arrived.get(key, NOTHING)
            yield from differences(field, f"{path}.{key}", *pair)
    elif shallow and are_lists and len(sent) == len(arrived):
        for index, pair in enumerate(zip(sent, arrived, strict=True)):
            yield from differences(field, f"{path}[{index}]", *pair)
    elif sent != arrived or isinstance(sent, bool) != isinstance(arrived, bool):
        yield Difference(field, path, sent, arrived)


def parse_arguments(text: object) -> Any:
    """Returns a call's arguments as JSON with every digit kept, or as text if they are not JSON."""
    try:
        return json.loads(text or "{}") if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text


def request_breach(found: Iterable[Difference]) -> Breaches:
    return _breach(list(found), "the client", "the upstream", NOWHERE)


def reply_breach(found: Iterable[Difference], place: Place = NOWHERE) -> Breaches:
    return _breach(list(found), "the upstream", "the client", place)


def _breach(found: list[Difference], sender: str, receiver: str, place: Place) -> Breaches:
    """Yields one breach that names every field, so that waiving one never hides another."""
    if not found:
        return
    fields = tuple(sorted({difference.field for difference in found}))
    firsts = {difference.field: difference for difference in reversed(found)}
    changes = tuple(
        Change(field, path, *quoted_pair(sent, arrived))
        for field, path, sent, arrived in map(firsts.__getitem__, fields)
    )
    clauses = [
        f"{path}: {sender} sent {sent}, {receiver} got {arrived}"
        for _, path, sent, arrived in changes[:MAX_FIELDS_SHOWN]
    ]
    if len(found) > len(clauses):
        clauses.append(f"and {len(found) - len(clauses):,} more")
    yield Breach("; ".join(clauses), place, fields, changes=changes)


def quoted_pair(sent: Any, arrived: Any) -> list[str]:
    """Quotes two values, and long texts from where they differ."""
    if isinstance(sent, str) and isinstance(arrived, str):
        start = quote_start(sent, arrived)
        if start > QUOTED_LENGTH - 2 * LEAD_IN_CHARACTERS:  # a quote would end too soon after it
            sent, arrived = f"...{sent[start:]}", f"...{arrived[start:]}"
    return ["nothing" if value is NOTHING else show(value) for value in (sent, arrived)]
