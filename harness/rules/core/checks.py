"""Holds what the checks of every API share: SDK types, the order of events, and quoting."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, expected, rule

SDK_TYPES = "The response types of the `openai` package."
LEAD_IN_CHARACTERS = 20  # quoted before the place that a message is about

# For each state, the events that may come and the state that each leads to. The first state is
# the start, and one that the table has no row for is an end.
Order = dict[str, dict[str, str]]


def quote_start(one: str, other: str) -> int:
    """Returns where to start quoting two texts: a little before their first difference."""
    same = sum(takewhile(bool, map(str.__eq__, one, other)))
    return max(same - LEAD_IN_CHARACTERS, 0)


def type_mismatches(reply: Reply, group: str) -> Breaches:
    """Yields a breach for each of the group's mismatches. The first names the others too."""
    if reply.mismatches and (found := [one for one in reply.mismatches if one.group == group]):
        others = ", ".join(mismatch.field for mismatch in found[1:])
        also = f"; also wrong: {others}" if others else ""
        yield Breach(found[0].message + also, found[0].place)
        yield from (Breach(mismatch.message, mismatch.place) for mismatch in found[1:])


def type_rule(id: str, level: Level, statement: str, breaks: str, **keywords: Any) -> None:
    """Registers a rule that reports the group of fields that the last part of its id names.

    Each group has a rule of its own, so that waiving one deviation does not waive all the types.
    `keywords` are those of `rule`.
    """
    group = id.partition(".")[2]

    def check(reply: Reply) -> Breaches:
        return type_mismatches(reply, group)

    check.__doc__ = statement
    rule(id, level, breaks=breaks, on=scopes.successes, **keywords)(check)


def out_of_order(
    order: Order, events: Iterable[tuple[int | None, str]], *, of: str = ""
) -> Breaches:
    """Yields a breach at the first of `events`, each a number and a type, that may not come then.

    Unlisted types may come anywhere. `of` names the item that the events are about.
    """
    known = {kind for moves in order.values() for kind in moves}
    about = f" for {of}" if of else ""
    state, after = next(iter(order)), "first"
    for number, kind in events:
        if kind not in known:
            continue
        moves, place = order.get(state, {}), Place(number, "type")
        if kind not in moves:
            yield expected(f"{' or '.join(moves) or 'nothing'} {after}{about}", kind, place)
            return
        state, after = moves[kind], f"after {kind}"
