"""Reports where a reply departs from the types of its dialect's official SDK."""

from collections.abc import Iterable
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, rule

SDK_TYPES = "The response types of the `openai` package."


def type_mismatches(reply: Reply, group: str) -> Breaches:
    """Yields the group's mismatches as one breach: the first in full, the others by name."""
    if reply.mismatches and (found := [one for one in reply.mismatches if one.group == group]):
        others = ", ".join(mismatch.field for mismatch in found[1:])
        also = f"; also wrong: {others}" if others else ""
        yield Breach(found[0].message + also, found[0].place)


def type_rule(
    dialect: str,
    evidence: str,
    id: str,
    level: Level,
    statement: str,
    breaks: str,
    explains: Iterable[str] = (),
) -> None:
    """Registers a rule that reports the group of fields that the last part of its id names.

    Each group has a rule of its own, so that waiving one deviation does not waive all the types.
    """
    group = id.partition(".")[2]

    def check(reply: Reply) -> Breaches:
        return type_mismatches(reply, group)

    check.__doc__ = statement
    register = partial(rule, evidence=evidence, breaks=breaks, on=scopes.successes)
    register(id, level, explains=explains, dialects=[dialect])(check)
