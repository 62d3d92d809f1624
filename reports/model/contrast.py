"""Compares the two sides of a fault: two requests of a case, or the two sides of a gateway."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult
from llmconform.harness.rules import RULES, Breach
from llmconform.harness.rules.core.registry import Change
from llmconform.harness.rules.gateway.differences import differences, quoted_pair
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.providers.core.exchange import Exchange
from llmconform.providers.core.jsonvalues import Json

NEARBY = 6  # requests on each side of the faulty one, among which its counterpart is sought
MOST_ROWS = 6  # for the requests, and again for the replies


class Table(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]


def most_similar(own: Exchange, sent: Sequence[Exchange], *, is_repeat: bool) -> Exchange | None:
    """Returns the nearby exchange of a case whose request differs least from `own`'s.

    A case varies one thing at a time, so that is the one which it was compared with. An equal
    request comes first if the rule is about repeats, and otherwise last.
    """
    names = [exchange.id for exchange in sent]
    place = names.index(own.id) if own.id in names else len(names)

    def rank(pair: tuple[int, Exchange]) -> tuple[bool, int, bool, int]:
        number, other = pair
        count = len(list(differences("", "", _asked(own), _asked(other))))
        return bool(count) == is_repeat, count, number > place, abs(number - place)

    nearby = [pair for pair in enumerate(sent) if 0 < abs(pair[0] - place) <= NEARBY]
    return min(nearby, key=rank)[1] if nearby else None


def _asked(exchange: Exchange) -> Json:
    return {"path": exchange.request.path, **exchange.request.params}


def contrast_table(own: Reply, other: Reply) -> Table:
    """Returns each field in which two requests differ, and then each in which their replies do."""
    sides = {
        "request": (_asked(own.exchange), _asked(other.exchange)),
        "reply": (_answered(own), _answered(other)),
    }
    rows = []
    for side, pair in sides.items():
        found = list(differences("", side, *pair))[:MOST_ROWS]
        rows += [[one.path, *quoted_pair(one.sent, one.arrived)] for one in found]
        rows += [] if found else [[side, "the same", "the same"]]
    heads = ["Field", "At fault", "The other"]
    return Table("Beside the most similar request of its case", heads, rows)


def _answered(reply: Reply) -> Json:
    """Returns what a reply means, which is alike for a plain one and a stream."""
    choice, usage = next(iter(reply.choices), None), reply.usage
    fields = {
        "status": reply.status,
        "text": reply.text,
        "reasoning": choice.reasoning if choice else "",
        "calls": [{"name": call.name, "arguments": call.arguments} for call in reply.calls],
        "finish_reason": reply.finish_reason,
    }
    if usage:
        fields |= {"prompt_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
    return fields if choice else {"status": reply.status, "body": reply.json}


def gateway_table(
    broken: BrokenRule, results: Iterable[CaseResult], stored: Mapping[str, Exchange]
) -> Table | None:
    """Returns an example of each field that a gateway changed, from whichever case shows it."""
    rule, changes = RULES.get(broken.rule), dict[str, Change]()
    findings = (one for result in results for one in result.findings if one.rule == broken.rule)
    for finding in [broken.example, *findings]:
        exchange = stored.get(finding.exchange or "")
        if rule and rule.check and exchange and not changes.keys() >= set(finding.fields):
            for breach in rule.check(Reply(exchange)) or ():
                found = breach.changes if isinstance(breach, Breach) else ()
                changes = {change.field: change for change in found} | changes
    rows = [[one.path, one.sent, one.arrived] for _, one in sorted(changes.items())]
    return Table("What the gateway changed", ["Field", "Sent", "Arrived"], rows) if rows else None
