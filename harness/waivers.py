"""Waivers: known faults that a team has accepted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmconform.harness.results import Fault, Finding


def case_matches(pattern: str, case: str) -> bool:
    """Returns whether a case id matches. A pattern without a `[variant]` matches every variant.

    Only `*` is special, since ids hold brackets.
    """
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(rf"{expression}(\[.*\])?", case) is not None


@dataclass(frozen=True)
class Waiver:
    """Permission to show one fault of a rule, or any, without failing the run."""

    rule: str
    reason: str
    cases: Sequence[str] = ()  # patterns; none means every case
    providers: Sequence[str] = ()  # labels; none means every provider
    flaky: bool = False  # the fault comes and goes, so the waiver is never stale
    fields: Sequence[str] = ()  # those that a gateway may change, each of which is a fault
    fault: str = ""  # its name; without it or `fields`, every fault of the rule is waived
    apis: Sequence[str] = ()  # none means every API
    seen_in: Sequence[str] = ()  # the cases in which to look whether the fault is gone

    @property
    def subject(self) -> str:
        return str(Fault(self.rule, self.fault)) if self.fault else self.rule

    @property
    def lists_cases(self) -> bool:
        """Returns whether it stands for the faults that the cases that it names in full show."""
        return bool(self.cases) and not self.fault and all("*" not in case for case in self.cases)

    @property
    def examples(self) -> Sequence[str]:
        """Returns the ids of the cases that are known to show its faults."""
        return self.seen_in or (self.cases if self.lists_cases else ())

    @property
    def needs_puppet(self) -> bool:
        """Returns whether only a run with a puppet can show that its fault is gone."""
        return any(re.match(r"puppet\b", name) for name in [self.rule, *self.seen_in])

    def applies_to(self, target: str, api: str) -> bool:
        return target in (self.providers or [target]) and api in (self.apis or [api])

    def covers_case(self, case: str) -> bool:
        return not self.cases or any(case_matches(pattern, case) for pattern in self.cases)

    def covers_fault(self, fault: Fault) -> bool:
        is_named = fault.name == self.fault or fault.name in self.fields
        return fault.rule == self.rule and (is_named or not (self.fault or self.fields))


def apply_waivers(
    findings: Iterable[Finding], waivers: Iterable[Waiver], case: str
) -> list[Finding]:
    """Returns the findings, each with the reason of the waiver that covers it, if any does.

    `waivers` are those that apply to the findings' target.
    """
    covering = [waiver for waiver in waivers if waiver.covers_case(case)]
    return [replace(one, waived=_reason(one.faults(case), covering)) for one in findings]


def _reason(faults: list[Fault], waivers: list[Waiver]) -> str | None:
    """Returns the last waiver's reason. A finding about several fields needs each one waived."""
    reasons = [[one.reason for one in waivers if one.covers_fault(fault)] for fault in faults]
    return reasons[-1][-1] if all(reasons) else None
