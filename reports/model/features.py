"""Rates each provider's features and JSON Schema keywords, for the tables of what works where.

A fault counts once, against the feature that it belongs to. Counting failed cases would let one
missing `[DONE]` fail every case that streams.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.results import NOT_SERVED, CaseResult, Level, Outcome, enough_answered
from llmconform.harness.rules import RULES
from llmconform.harness.rules.core.registry import ERRORS, STREAMING
from llmconform.harness.verdict.criteria import feature_works
from llmconform.harness.wording import plural
from llmconform.providers.config.fields import Feature

Checks = Sequence[list[CaseResult]]  # the cases of each provider

CHAT = "chat"
SDK_RULE = "sdk.helpers"
# The rules that break when a value does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = {"structured.strict-schema", "tool.strict-arguments"}
NO_JSON = "structured.json"  # with no JSON to validate, a keyword is neither kept nor broken


class State(NamedTuple):
    """A word, and the tone that gives it an icon and a colour."""

    word: str
    tone: str  # good, warn, bad, note, unknown or quiet


class Health(Enum):
    WORKS = State("Works", "good")
    IN_PART = State("In part", "note")  # the rest is cleanly refused
    AFFECTED = State("Affected", "note")  # its cases fail only on the faults of other features
    FAULTY = State("Faulty", "warn")
    BROKEN = State("Broken", "bad")  # mostly ignored or not served
    NOT_SHOWN = State("Not shown", "unknown")
    UNJUDGED = State("Unjudged", "unknown")


SOUND = (Health.WORKS, Health.IN_PART, Health.AFFECTED)


@dataclass
class FeatureReport:
    """One provider's cases of one feature, and the faults that count against it."""

    name: str
    results: list[CaseResult] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the MUST rules that belong to it

    @cached_property
    def health(self) -> Health:
        judged = [result for result in self.results if result.exercised]
        if not judged:
            return Health.FAULTY if self.faults else Health.UNJUDGED
        failing = any(map(_must_rules, judged))
        if not self._seen_to_work(judged):
            is_blamed = self.faults or NOT_SERVED in _must_rules(*judged)
            return Health.BROKEN if is_blamed else Health.NOT_SHOWN
        if self.faults:
            return Health.FAULTY
        if failing:
            return Health.AFFECTED
        gaps = any(r.outcome in (Outcome.UNSUPPORTED, Outcome.ERROR) for r in self.results)
        return Health.IN_PART if gaps else Health.WORKS

    @property
    def state(self) -> State:
        if self.health is Health.UNJUDGED:
            return _unjudged_state(self.results)
        word, tone = self.health.value
        if self.health is Health.FAULTY:
            word = plural(len(self.faults), "fault")
        return State(word, tone)

    def _seen_to_work(self, judged: list[CaseResult]) -> bool:
        if self.name in judged[0].features:
            return feature_works(self.name, judged)
        served = sum(NOT_SERVED not in _must_rules(result) for result in judged)
        return enough_answered(served, len(judged))


def topics(result: CaseResult) -> list[str]:
    """Returns a case's features, or else its area, which every provider must have."""
    return result.features or [result.case.partition("/")[0]]


def _must_rules(*results: CaseResult) -> set[str]:
    return {f.rule for result in results for f in result.findings if f.level == Level.MUST}


def _as_refusal(result: CaseResult) -> CaseResult:
    """Returns a refused case as unsupported, though the form of its error failed a strict run."""
    faults = [RULES.get(finding.rule) for finding in result.findings if finding.level.is_fault]
    only_form = all(
        rule and rule.feature == ERRORS and rule.level == Level.SHOULD for rule in faults
    )
    is_refusal = result.exercised and result.reason.startswith("HTTP ") and faults and only_form
    return replace(result, outcome=Outcome.UNSUPPORTED) if is_refusal else result


def feature_reports(results: Sequence[CaseResult]) -> dict[str, FeatureReport]:
    reports: dict[str, FeatureReport] = {}
    broke: defaultdict[str, list[CaseResult]] = defaultdict(list)
    for result in map(_as_refusal, results):
        for name in topics(result):
            reports.setdefault(name, FeatureReport(name)).results.append(result)
        # The SDK's failure counts only if no other rule names the fault.
        for rule in _must_rules(result) - {SDK_RULE} or _must_rules(result):
            broke[rule].append(result)
    for rule, cases in sorted(broke.items()):
        for name in _features_to_blame(rule, cases):
            reports.setdefault(name, FeatureReport(name)).faults.append(rule)
    return reports


def _features_to_blame(rule: str, cases: list[CaseResult]) -> set[str]:
    """Returns the feature that the rule names or, failing that, the one its cases share."""
    if rule == NOT_SERVED:  # requests that go unserved in two features are seldom one fault
        return {topics(case)[-1] for case in cases}
    seen_in = Counter(name for case in cases for name in topics(case))
    if known := RULES.get(rule):  # a user's rule may not be loaded
        if ignored := [name for name in known.shows_ignored if name in seen_in]:
            return {ignored[0]}
        if known.feature:
            return {known.feature}
    if basic := [case.case for case in cases if topics(case) == [CHAT]]:
        return {STREAMING if all("stream" in case for case in basic) else CHAT}
    return {seen_in.most_common(1)[0][0]}


def feature_matrix(checks: Checks) -> dict[str, list[State]]:
    """Returns each feature's state with each provider."""
    columns = [feature_reports(results) for results in checks]
    places: dict[str, int] = {feature: place for place, feature in enumerate(Feature)}
    names = {name for column in columns for name in column}
    return {
        name: [column.get(name, FeatureReport(name)).state for column in columns]
        for name in sorted(names, key=lambda name: (places.get(name, -1), name))
    }


def keyword_matrix(checks: Checks) -> dict[str, list[State]]:
    """Returns each JSON Schema keyword's state with each provider."""
    found = {result.keyword for results in checks for result in results if result.keyword}
    keywords = sorted(found, key=str.lower)
    return {word: [_keyword_state(word, results) for results in checks] for word in keywords}


def _keyword_state(keyword: str, cases: list[CaseResult]) -> State:
    results = [_as_refusal(result) for result in cases if result.keyword == keyword]
    broken = _must_rules(*results)
    if not any(result.exercised for result in results):
        return _unjudged_state(results)
    if broken & SCHEMA_RULES:
        return State("Ignored", "bad")
    if any(result.outcome == Outcome.UNSUPPORTED for result in results):
        return Health.IN_PART.value
    if any(r.exercised and not r.reason and NO_JSON not in _must_rules(r) for r in results):
        return State("Enforced", "good")
    if NOT_SERVED in broken:
        return Health.BROKEN.value
    return Health.NOT_SHOWN.value  # it failed for another fault


def _unjudged_state(results: list[CaseResult]) -> State:
    outcomes = {result.outcome for result in results}
    if Outcome.UNSUPPORTED in outcomes:
        return State("Unsupported", "quiet")
    if Outcome.ERROR in outcomes:
        return State("Error", "unknown")
    return State("Inconclusive", "unknown") if outcomes else State("Not run", "quiet")
