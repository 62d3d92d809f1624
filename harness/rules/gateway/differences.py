"""Where two JSON values differ, and how a finding words that."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llmconform.harness.quoting import QUOTED_LENGTH, show
from llmconform.harness.results import NOWHERE, Place
from llmconform.harness.rules.registry import Breach, Breaches

NOTHING: Any = object()  # on the side that lacks the value
DEEPEST = 64
MOST_SHOWN = 3
LEAD_IN = 20  # characters quoted before the first that differs


class Difference(NamedTuple):
    field: str  # the name that a waiver knows it by
    path: str
    sent: Any
    arrived: Any


def differences(field: str, path: str, sent: Any, arrived: Any) -> Iterator[Difference]:
    """The innermost values that differ. The order of keys and 1 against 1.0 do not count."""
    shallow = path.count(".") + path.count("[") < DEEPEST
    if shallow and isinstance(sent, dict) and isinstance(arrived, dict):
        for key in sent | arrived:
            pair = sent.get(key, NOTHING), arrived.get(key, NOTHING)
            yield from differences(field, f"{path}.{key}", *pair)
    elif (
        shallow
        and isinstance(sent, list)
        and isinstance(arrived, list)
        and len(sent) == len(arrived)
    ):
        for index, pair in enumerate(zip(sent, arrived, strict=True)):
            yield from differences(field, f"{path}[{index}]", *pair)
    elif sent != arrived or isinstance(sent, bool) != isinstance(arrived, bool):
        yield Difference(field, path, sent, arrived)


def arguments(text: object) -> Any:
    """What a call's arguments mean, with every digit kept, or the text if it is not JSON."""
    try:
        return json.loads(text or "{}") if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text


def on_the_way_up(found: Iterable[Difference]) -> Breaches:
    return _breach(list(found), "the client", "the upstream", NOWHERE)


def on_the_way_back(found: Iterable[Difference], place: Place = NOWHERE) -> Breaches:
    return _breach(list(found), "the upstream", "the client", place)


def _breach(found: list[Difference], sender: str, receiver: str, place: Place) -> Breaches:
    """One for them all, so that waiving one field never hides another."""
    if not found:
        return
    fields = tuple(sorted({difference.field for difference in found}))
    firsts = {difference.field: difference for difference in reversed(found)}
    clauses = []
    for field in fields[:MOST_SHOWN]:
        sent, arrived = _quoted(firsts[field].sent, firsts[field].arrived)
        clauses.append(f"{firsts[field].path}: {sender} sent {sent}, {receiver} got {arrived}")
    if len(found) > len(clauses):
        clauses.append(f"and {len(found) - len(clauses):,} more")
    yield Breach("; ".join(clauses), place, fields)


def _quoted(sent: Any, arrived: Any) -> list[str]:
    if isinstance(sent, str) and isinstance(arrived, str):
        same = len(os.path.commonprefix([sent, arrived]))  # noqa: RUF071
        if same > QUOTED_LENGTH - LEAD_IN:
            sent, arrived = (f"...{text[same - LEAD_IN :]}" for text in (sent, arrived))
    return ["nothing" if value is NOTHING else show(value) for value in (sent, arrived)]
