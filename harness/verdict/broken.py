"""Sums up each broken rule over all of a provider's cases, and chooses its example."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass

from llmconform.harness.results import CaseResult, Finding, Level
from llmconform.harness.rules.core.registry import RULES, Harm, title_of
from llmconform.harness.verdict.faults import Sighting
from llmconform.providers.core.exchange import Exchange, Expect

RuleKey = tuple[str, str]  # a rule's id, and the kind of fault under a puppet's rules
FindExchange = Callable[[str], Exchange | None]


@dataclass(frozen=True)
class BrokenRule:
    """One rule that a provider broke, summed up over all of the provider's cases."""

    rule: str
    level: Level
    count: int  # of findings
    cases: list[str]
    example: Finding  # with the smallest exchange, of the valid and finished ones if there are any
    example_case: str
    waived: bool  # in every case
    fields: list[str]  # that a gateway changed
    faults: list[str]  # the names of those at its level, and not waived unless all are
    kind: str = ""  # a puppet's rules each cover many kinds of fault, which are summed up apart

    @property
    def key(self) -> RuleKey:
        return self.rule, self.kind

    @property
    def name(self) -> str:
        return f"{self.rule} ({self.kind})" if self.kind else self.rule

    @property
    def title(self) -> str:
        """Returns what went wrong, without the kind, which may quote a server's error."""
        return title_of(self.rule)


def weight_of(rule: str, cases: Sized) -> float:
    """Returns how much a rule matters that broke in these cases, to rank it within its level."""
    return (RULES[rule].harm if rule in RULES else Harm.CLIENTS).value * len(cases)


def sightings_by_rule(results: Iterable[CaseResult]) -> dict[RuleKey, list[Sighting]]:
    by_rule = defaultdict(list)
    for result in results:
        for finding in result.findings:
            by_rule[finding.rule, finding.puppet_fault].append(Sighting(result.case, finding))
    return by_rule


def broken_rules(results: list[CaseResult], find_exchange: FindExchange) -> list[BrokenRule]:
    """Returns each broken rule once, worst first."""
    broken = [sum_up(found, find_exchange) for found in sightings_by_rule(results).values()]
    return sorted(broken, key=lambda b: (b.level.rank, b.waived, -b.count, b.key))


def sum_up(found: list[Sighting], find_exchange: FindExchange) -> BrokenRule:
    """Returns the sum of some findings of one rule."""

    def example_rank(sighting: Sighting) -> tuple[bool, int, bool, bool, float]:
        finding = sighting.finding
        exchange = find_exchange(finding.exchange or "")
        size = len(exchange.request.encode()) + len(exchange.body) if exchange else float("inf")
        invalid = exchange is not None and exchange.expect is Expect.REFUSED
        unfinished = exchange is not None and exchange.failure is not None
        return finding.waived is not None, finding.level.rank, invalid, unfinished, size

    example_case, example = min(found, key=example_rank)
    level, waived = example.level, example.waived is not None
    counted = [(case, one) for case, one in found if waived or one.waived is None]
    faults = {f.name for case, one in counted if one.level is level for f in one.faults(case)}
    return BrokenRule(
        example.rule,
        level,
        count=sum(finding.count for _, finding in found),
        cases=sorted({case for case, _ in found}),
        example=example,
        example_case=example_case,
        waived=waived,
        fields=sorted({name for _, finding in counted for name in finding.fields}),
        faults=sorted(faults),
        kind=example.puppet_fault,
    )
