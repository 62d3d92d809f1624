"""Known faults that a team has agreed to live with, and when such an excuse has gone stale."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmconform.harness.results import CaseResult, Finding, Outcome


def case_matches(pattern: str, case: str) -> bool:
    """Only `*` is special, since ids hold brackets. An id without its `[variant]` matches all."""
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(rf"{expression}(\[.*\])?", case) is not None


@dataclass(frozen=True)
class Waiver:
    rule: str
    reason: str
    cases: Sequence[str] = ()  # patterns; none means every case
    providers: Sequence[str] = ()  # labels; none means every provider
    flaky: bool = False  # the fault comes and goes, so the waiver is never stale

    def applies_to(self, target: str) -> bool:
        return not self.providers or target in self.providers

    def covers(self, target: str, case: str) -> bool:
        in_scope = not self.cases or any(case_matches(pattern, case) for pattern in self.cases)
        return in_scope and self.applies_to(target)

    def is_stale(self, results: Sequence[CaseResult], *, every_case_ran: bool) -> bool:
        """True when all of its cases ran and its rule held in each."""
        covered = [result for result in results if self.covers(result.target, result.case)]
        if self.flaky or not covered or set(self.providers) - {result.target for result in covered}:
            return False
        if any(finding.rule == self.rule for result in covered for finding in result.findings):
            return False
        if not self.cases:
            return every_case_ran and all(result.outcome != Outcome.ERROR for result in covered)
        named_in_full = set(self.cases) <= {result.case for result in covered}
        return (every_case_ran or named_in_full) and all(result.exercised for result in covered)


def apply_waivers(
    findings: Iterable[Finding], waivers: Iterable[Waiver], target: str, case: str
) -> list[Finding]:
    reasons = {waiver.rule: waiver.reason for waiver in waivers if waiver.covers(target, case)}
    return [replace(finding, waived=reasons.get(finding.rule)) for finding in findings]
