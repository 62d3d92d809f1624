"""Holds what the checks of every API share: SDK types, the order of events, and quoting."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, Scope, expected, rule

SDK_TYPES = "The response types of the `openai` package."
LEAD_IN_CHARACTERS = 20  # quoted before the place that a message is about

# For each state, the events that may come and the state that each leads to. The first state is
# the start, and one that the table has no row for is an end.
Order = dict[str, dict[str, str]]


def same_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Returns how many characters or words the two begin with alike."""
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def quote_start(one: str, other: str) -> int:
    """Returns where to start quoting two texts: a little before their first difference."""
    return max(same_length(one, other) - LEAD_IN_CHARACTERS, 0)


def as_should(breach: Breach, fault: str) -> Breach:
    """Returns a breach of a MUST rule as a SHOULD, for a way of breaking it that clients survive.

    It keeps the rule's id, which users' waivers and baselines already hold. `fault` tells it
    from the ways that are MUSTs.
    """
    return breach._replace(level=Level.SHOULD, fault=fault)


def type_mismatches(reply: Reply, group: str) -> Breaches:
    """Yields a breach for each of the group's mismatches. The first names the others too."""
    if reply.mismatches and (found := [one for one in reply.mismatches if one.group == group]):
        others = ", ".join(mismatch.field for mismatch in found[1:])
        also = f"; also wrong: {others}" if others else ""
        for one in found:
            # A model may have chosen a free key, so the object that holds it names the fault.
            name = one.field.rpartition(".")[2]
            fault = None if (one.place.path or "").endswith((f".{name}", "]", one.field)) else name
            yield Breach(one.message + also * (one is found[0]), one.place, fault=fault)


def type_rule(
    id: str,
    level: Level,
    statement: str,
    breaks: str,
    survived: Scope | None = None,
    **keywords: Any,
) -> None:
    """Registers a rule that reports the group of fields that the last part of its id names.

    Each group has a rule of its own, so that waiving one deviation does not waive all the types.
    It is only a SHOULD in the replies that `survived` selects. `keywords` are those of `rule`.
    """
    group = id.partition(".")[2]

    def check(reply: Reply) -> Breaches:
        for breach in type_mismatches(reply, group):
            key = (breach.place.path or "").rpartition(".")[2]
            yield as_should(breach, f"unread {key}") if survived and survived(reply) else breach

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
            fault = f"expected {next(iter(moves), 'the end')}"
            yield expected(f"{' or '.join(moves) or 'nothing'} {after}{about}", kind, place, fault)
            return
        state, after = moves[kind], f"after {kind}"
