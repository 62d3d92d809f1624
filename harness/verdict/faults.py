"""Finds the faults that a run shows, and decides whether one that it does not show is gone.

A fault belongs to the server, and a case only happens to show it. It is a rule and a name that the
rule gives (`Finding.fault`), such as the schema keyword that was ignored.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple, Self

from llmconform.harness.reply import Reply
from llmconform.harness.results import (
    BY_CASE,
    INTERMITTENT,
    NOT_SERVED,
    CaseResult,
    Fault,
    Finding,
    Outcome,
    enough_answered,
)
from llmconform.harness.rules import RULES, judge
from llmconform.harness.rules.core.registry import Harm, suppressors_of
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.store.upgrade import NARROWED_RULES
from llmconform.harness.waivers import Waiver, case_matches
from llmconform.providers.core.exchange import Exchange

SDK_HELPERS = "sdk.helpers"
# By the start of a rule's id, the rules that leave it nothing to read when they are broken.
READS_AFTER = {
    "": ("http.", "sse.json", "schema.choices", "choice.token-limit", "finish.stop-has-output"),
    "tool": ("tool.call-", "text.no-call-markup", "finish.reason-has-calls", "schema.calls"),
}


class CaseRun(NamedTuple):
    """A case's result as it was stored, its exchanges, and its findings under today's rules."""

    result: CaseResult
    exchanges: list[Exchange]
    findings: list[Finding]

    @classmethod
    def as_stored(cls, result: CaseResult) -> Self:
        return cls(result, [], result.findings)

    @property
    def failed(self) -> bool:
        """Returns whether the server failed a request every time that it was sent."""
        return any(
            finding.rule == NOT_SERVED and not finding.may_vanish for finding in self.findings
        )

    @property
    def faults(self) -> set[Fault]:
        return {fault for finding in self.findings for fault in finding.faults(self.result.case)}


class Sighting(NamedTuple):
    """A case in which a fault showed."""

    case: str
    finding: Finding


Sightings = dict[Fault, list[Sighting]]


def cases_of(run: Run) -> defaultdict[str, dict[str, CaseRun]]:
    """Returns the results by target and case, judged again so that any two releases compare."""
    is_current = run.release == version("llmconform")
    cases: defaultdict[str, dict[str, CaseRun]] = defaultdict(dict)
    for result in run.results():
        ids = [*result.exchanges, *(f.exchange or "" for f in result.findings)]
        exchanges = [run.exchanges[id] for id in dict.fromkeys(ids) if id in run.exchanges]
        findings = _todays_findings(result, exchanges, is_current=is_current)
        faults = [finding for finding in findings if finding.level.is_fault]
        cases[result.target][result.case] = CaseRun(result, exchanges, faults)
    return cases


def _todays_findings(
    result: CaseResult, exchanges: list[Exchange], *, is_current: bool
) -> Iterator[Finding]:
    stored = {(f.rule, f.fault, f.exchange): f for f in result.findings}
    by_rule = {(f.rule, f.exchange): f for f in result.findings}
    evidence, held = {f.exchange for f in result.findings}, {one.id for one in exchanges}
    for exchange in exchanges:
        # The last reply of an error is about the account or the quota, and was not judged.
        if result.outcome is not Outcome.ERROR or exchange.id in evidence:
            sdk_failed = stored.get((SDK_HELPERS, BY_CASE, exchange.id))
            for found in judge(Reply(exchange), sdk=bool(sdk_failed), each_fault=True):
                if found.sdk and found.gates(strict=False):  # the cause, which now stands alone
                    stored.pop((SDK_HELPERS, BY_CASE, exchange.id), None)
                then = by_rule.get((found.rule, exchange.id), found)
                then = stored.pop((found.rule, found.fault, exchange.id), then)
                found = replace(found, waived=then.waived, flaky=then.flaky)
                if then.fault == INTERMITTENT:
                    found = replace(found, fault=INTERMITTENT)
                elif (
                    found.rule == NOT_SERVED and result.flaky and not (result.reason or then.fault)
                ):
                    found = found.as_flaky()  # an older release knew only that a retry was served
                yield found
    for found in stored.values():
        rule = RULES.get(found.rule)
        if rule and not rule.check:
            yield replace(found, level=rule.level, fault=rule.finding(found.message).fault)
        elif not (rule and found.exchange in held) or (is_current and found.fault):
            yield found  # a user's rule, or one that a case reported under


def sightings_in(cases: Iterable[CaseRun]) -> Sightings:
    """Returns each fault with the cases that show it, in the order of their ids."""
    found: defaultdict[Fault, dict[str, Sighting]] = defaultdict(dict)
    for case in sorted(cases, key=lambda case: case.result.case):
        for finding in case.findings:
            for fault in finding.faults(case.result.case):
                found[fault].setdefault(case.result.case, Sighting(case.result.case, finding))
    return {fault: list(by_case.values()) for fault, by_case in found.items()}


def was_looked_for(rule: str, cases: Sequence[CaseRun], known: Container[Fault] = ()) -> bool:
    """Returns whether most of these cases would have shown a breach of the rule.

    A case would not if it stopped early, or has a fault that may hide the breach and is not
    `known` to have been beside it: one that fails the case, damages its output or shows a feature
    to be ignored, or one that the rule gives way to.
    """
    if rule == NOT_SERVED:  # an answer or a clean refusal is all that it takes
        return bool(cases) and not any(
            case.result.outcome is Outcome.ERROR or case.failed for case in cases
        )
    hiding = [
        name for start, names in READS_AFTER.items() if rule.startswith(start) for name in names
    ]
    hiding += [one.id for one in RULES.values() if one.shows_ignored or one.harm is Harm.OUTPUT]
    hiding.append(rule)
    hiding += [one.rule for one in suppressors_of(rule)] if rule in RULES else []

    def may_hide(finding: Finding, case: str) -> bool:
        lists_all = finding.rule == rule and finding.fields  # as a gateway rule does
        if lists_all or all(fault in known for fault in finding.faults(case)):
            return False
        gives_way = finding.rule.startswith(tuple(hiding)) and finding.level.is_fault
        return gives_way or finding.fails(strict=False)

    clear = [
        case.result.ran_to_its_end and not any(may_hide(f, case.result.case) for f in case.findings)
        for case in cases
    ]
    return enough_answered(sum(clear), len(cases))


def is_stale(
    waiver: Waiver, targets: Sequence[TargetInfo], cases: Sequence[CaseRun], *, whole: bool
) -> bool:
    """Returns whether a waiver's fault was looked for wherever it is waived, and is gone.

    `whole` says that no case was left out of the run.
    """
    apis = {
        info.name: info.dialect for info in targets if waiver.applies_to(info.name, info.dialect)
    }
    all_ran = apis.keys() >= set(waiver.providers) and set(apis.values()) >= set(waiver.apis)
    outdated = waiver.lists_cases and waiver.rule in NARROWED_RULES
    own = [case for case in cases if case.result.target in apis]
    covered = [case for case in own if waiver.covers_case(case.result.case)]
    searched = own if waiver.lists_cases else covered
    found = any(waiver.covers_fault(fault) for case in searched for fault in case.faults)
    if waiver.flaky or outdated or found or not (all_ran and covered):
        return False
    if any(case.result.outcome is Outcome.ERROR for case in covered):
        return False
    if not (patterns := waiver.seen_in or waiver.cases):
        ended = [case for case in covered if case.result.ran_to_its_end]
        return whole and bool(ended) and all(was_looked_for(waiver.rule, [case]) for case in ended)
    named = [case for case in covered if any(case_matches(p, case.result.case) for p in patterns)]
    if not (whole or set(patterns) <= {case.result.case for case in named}):
        return False
    groups = [named] if waiver.examples or not named else [[case] for case in named]
    return all(was_looked_for(waiver.rule, group) for group in groups)


def by_fault(waiver: Waiver, sightings: Mapping[Fault, list[Sighting]]) -> list[Waiver]:
    """Returns a waiver that lists cases as waivers, in any case, of the faults that those show."""
    return [
        replace(waiver, cases=(), fields=(), fault=fault.name, seen_in=listed)
        for fault, seen in sightings.items()
        if waiver.lists_cases
        and waiver.covers_fault(fault)
        and (listed := [case for case, _ in seen if case in waiver.cases])
    ]
