"""Waivers: known faults that a team has accepted, and the test for one that has gone stale."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmconform.harness.results import CaseResult, Finding, Outcome


def case_matches(pattern: str, case: str) -> bool:
    """Returns whether a case id matches. A pattern without a `[variant]` matches every variant.

    Only `*` is special, since ids hold brackets.
    """
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(rf"{expression}(\[.*\])?", case) is not None


@dataclass(frozen=True)
class Waiver:
    """Permission to break one rule without failing the run, in some cases or providers."""

    rule: str
    reason: str
    cases: Sequence[str] = ()  # patterns; none means every case
    providers: Sequence[str] = ()  # labels; none means every provider
    flaky: bool = False  # the fault comes and goes, so the waiver is never stale
    fields: Sequence[str] = ()  # those that a gateway may change; none means any

    def applies_to(self, target: str) -> bool:
        return not self.providers or target in self.providers

    def covers(self, target: str, case: str) -> bool:
        in_scope = not self.cases or any(case_matches(pattern, case) for pattern in self.cases)
        return in_scope and self.applies_to(target)

    def is_stale(self, results: Sequence[CaseResult], *, every_case_ran: bool) -> bool:
        """Returns whether all of its cases ran and its rule held in each."""
        covered = [result for result in results if self.covers(result.target, result.case)]
        if self.flaky or not covered or set(self.providers) - {result.target for result in covered}:
            return False
        found = [f for result in covered for f in result.findings if f.rule == self.rule]
        if any(not self.fields or set(self.fields).intersection(f.fields) for f in found):
            return False
        if not self.cases:
            return every_case_ran and all(result.outcome != Outcome.ERROR for result in covered)
        named_in_full = set(self.cases) <= {result.case for result in covered}
        return (every_case_ran or named_in_full) and all(result.exercised for result in covered)


def apply_waivers(
    findings: Iterable[Finding], waivers: Iterable[Waiver], target: str, case: str
) -> list[Finding]:
    """Returns the findings, each with the reason of the waiver that covers it, if any does."""
    covering = [waiver for waiver in waivers if waiver.covers(target, case)]
    return [replace(finding, waived=_reason(finding, covering)) for finding in findings]


def _reason(finding: Finding, waivers: Iterable[Waiver]) -> str | None:
    """Returns the waiver's reason. A finding about several fields needs each of them waived."""
    own = [waiver for waiver in waivers if waiver.rule == finding.rule]
    if whole := [waiver for waiver in own if not waiver.fields]:
        return whole[-1].reason
    own = [waiver for waiver in own if set(waiver.fields).intersection(finding.fields)]
    waived = {name for waiver in own for name in waiver.fields}
    return own[-1].reason if own and waived.issuperset(finding.fields) else None
