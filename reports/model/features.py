"""Rates each feature. A fault counts once, against the feature that it belongs to.

Counting failed cases would let one missing `[DONE]` fail every case that streams.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from llmconform.harness.results import CaseResult, Level, Outcome, enough_answered
from llmconform.harness.rules.core.registry import STREAMING
from llmconform.harness.rules.features import feature_of, ignored_features
from llmconform.harness.verdict.criteria import NOT_SERVED, feature_works

CHAT = "chat"
SDK_RULE = "sdk.helpers"


class Health(StrEnum):
    WORKS = "Works"
    IN_PART = "In part"  # the rest is cleanly refused
    AFFECTED = "Affected"  # its cases fail only on the faults of other features
    FAULTY = "Faulty"
    BROKEN = "Broken"  # mostly ignored or not served
    NOT_SHOWN = "Not shown"
    UNJUDGED = "Unjudged"


SOUND = (Health.WORKS, Health.IN_PART, Health.AFFECTED)


@dataclass
class FeatureReport:
    """One provider's cases of one feature, and the faults that count against it."""

    name: str
    results: list[CaseResult] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the MUST rules that belong to it

    @property
    def health(self) -> Health:
        judged = [result for result in self.results if result.exercised]
        if not judged:
            return Health.FAULTY if self.faults else Health.UNJUDGED
        failing = any(map(must_rules, judged))
        if not self._seen_to_work(judged):
            return Health.BROKEN if failing else Health.NOT_SHOWN
        if self.faults:
            return Health.FAULTY
        if failing:
            return Health.AFFECTED
        gaps = any(r.outcome in (Outcome.UNSUPPORTED, Outcome.ERROR) for r in self.results)
        return Health.IN_PART if gaps else Health.WORKS

    def _seen_to_work(self, judged: list[CaseResult]) -> bool:
        if self.name in judged[0].features:
            return feature_works(self.name, judged)
        served = sum(NOT_SERVED not in must_rules(result) for result in judged)
        return enough_answered(served, len(judged))


def topics(result: CaseResult) -> list[str]:
    """Returns a case's features, or else its area, which every provider must have."""
    return result.features or [result.case.partition("/")[0]]


def must_rules(*results: CaseResult) -> set[str]:
    return {f.rule for result in results for f in result.findings if f.level == Level.MUST}


def _causes(result: CaseResult) -> set[str]:
    """Returns the broken MUST rules, without the SDK's failure if another names the fault."""
    return must_rules(result) - {SDK_RULE} or must_rules(result)


def feature_reports(results: Sequence[CaseResult]) -> dict[str, FeatureReport]:
    reports: dict[str, FeatureReport] = {}
    broke: defaultdict[str, list[CaseResult]] = defaultdict(list)
    for result in results:
        for name in topics(result):
            reports.setdefault(name, FeatureReport(name)).results.append(result)
        for rule in _causes(result):
            broke[rule].append(result)
    for rule, cases in sorted(broke.items()):
        # Requests that go unserved in two features are seldom one fault.
        blamed = (
            {topics(case)[-1] for case in cases}
            if rule == NOT_SERVED
            else {_feature_to_blame(rule, cases)}
        )
        for name in blamed:
            reports.setdefault(name, FeatureReport(name)).faults.append(rule)
    return reports


def _feature_to_blame(rule: str, cases: list[CaseResult]) -> str:
    """Returns the feature that the rule names or, failing that, the one its cases share."""
    seen_in = Counter(name for case in cases for name in topics(case))
    if ignored := [name for name in ignored_features(rule) if name in seen_in]:
        return ignored[0]
    if feature := feature_of(rule):
        return feature
    basic = [case.case for case in cases if topics(case) == [CHAT]]
    if basic:
        return STREAMING if all("stream" in case for case in basic) else CHAT
    return seen_in.most_common(1)[0][0]
