"""What works where: features and JSON Schema keywords, by provider."""

from collections.abc import Sequence
from typing import NamedTuple

from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.verdict.criteria import NOT_SERVED
from llmconform.harness.wording import plural
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.features import FeatureReport, Health, feature_reports, must_rules
from llmconform.reports.model.providers import ProviderReport, State

# The rules that break when a value does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = {"structured.strict-schema", "tool.strict-arguments"}
NO_VALUE = "structured.json"  # with no JSON to validate, a keyword is neither kept nor broken
TONES = {
    Health.WORKS: "good",
    Health.IN_PART: "note",
    Health.AFFECTED: "note",
    Health.BROKEN: "bad",
    Health.NOT_SHOWN: "unknown",
}


class MatrixRow(NamedTuple):
    name: str
    cells: list[State]  # one a subject


def feature_matrix(subjects: Sequence[ProviderReport]) -> list[MatrixRow]:
    columns = [feature_reports(subject.checks) for subject in subjects]
    places: dict[str, int] = {feature: place for place, feature in enumerate(Feature)}
    names = {name for column in columns for name in column}
    return [
        MatrixRow(name, [_feature_state(own.get(name, FeatureReport(name))) for own in columns])
        for name in sorted(names, key=lambda name: (places.get(name, -1), name))
    ]


def keyword_matrix(subjects: Sequence[ProviderReport]) -> list[MatrixRow]:
    def cell(subject: ProviderReport, keyword: str) -> State:
        return _keyword_state([result for result in subject.checks if result.keyword == keyword])

    keywords = {r.keyword for subject in subjects for r in subject.checks if r.keyword}
    return [
        MatrixRow(keyword, [cell(subject, keyword) for subject in subjects])
        for keyword in sorted(keywords, key=str.lower)
    ]


def _feature_state(feature: FeatureReport) -> State:
    health = feature.health
    if health is Health.UNJUDGED:
        return _unjudged_state(feature.results)
    if health is Health.FAULTY:
        return State(plural(len(feature.faults), "fault"), "warn")
    return State(health.value, TONES[health])


def _keyword_state(results: list[CaseResult]) -> State:
    broken = must_rules(*results)
    if not any(result.exercised for result in results):
        return _unjudged_state(results)
    if broken & SCHEMA_RULES:
        return State("Ignored", "bad")
    if any(result.outcome == Outcome.UNSUPPORTED for result in results):
        return State("In part", "note")
    if any(r.exercised and not r.reason and NO_VALUE not in must_rules(r) for r in results):
        return State("Enforced", "good")
    if NOT_SERVED in broken:
        return State("Broken", "bad")
    return State("Not shown", "unknown")  # it failed for another fault


def _unjudged_state(results: list[CaseResult]) -> State:
    outcomes = {result.outcome for result in results}
    if Outcome.UNSUPPORTED in outcomes:
        return State("Unsupported", "quiet")
    if Outcome.ERROR in outcomes:
        return State("Error", "unknown")
    return State("Inconclusive", "unknown") if outcomes else State("Not run", "quiet")
