"""What works where: features and JSON Schema keywords, by provider."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from llmconform.harness.proof import feature_works
from llmconform.harness.results import CaseResult, Level, Outcome
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.providers import ProviderReport, State

# The rules that break when output does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = ("structured.", "tool.strict")
GENERAL_SHARE = 0.25  # of the basic chat cases


class MatrixRow(NamedTuple):
    name: str
    cells: list[State]  # one a subject


def topics(result: CaseResult) -> list[str]:
    """A case's features, or else its area, which every provider must have."""
    return result.features or [result.case.partition("/")[0]]


def feature_matrix(subjects: Sequence[ProviderReport]) -> list[MatrixRow]:
    general = [_general_faults(subject) for subject in subjects]
    places: dict[str, int] = {feature: place for place, feature in enumerate(Feature)}
    rows = [
        MatrixRow(name, [*map(partial(_feature_state, name), columns, general)])
        for name, columns in _grouped(subjects, topics)
    ]
    return sorted(rows, key=lambda row: places.get(row.name, -1))


def keyword_matrix(subjects: Sequence[ProviderReport]) -> list[MatrixRow]:
    groups = _grouped(subjects, lambda result: filter(None, [result.keyword]))
    return [MatrixRow(name, [*map(_keyword_state, columns)]) for name, columns in groups]


def _grouped(
    subjects: Sequence[ProviderReport], names: Callable[[CaseResult], Iterable[str]]
) -> list[tuple[str, list[list[CaseResult]]]]:
    """Each name, with each subject's cases that go by it."""
    groups: dict[str, list[list[CaseResult]]] = defaultdict(lambda: [[] for _ in subjects])
    for column, subject in enumerate(subjects):
        for result in subject.checks:
            for name in names(result):
                groups[name][column].append(result)
    return sorted(groups.items(), key=lambda group: group[0].lower())


def _must_rules(*results: CaseResult) -> set[str]:
    return {f.rule for result in results for f in result.findings if f.level == Level.MUST}


def _general_faults(subject: ProviderReport) -> set[str]:
    """A fault of every stream, say, fails cases everywhere and tells nothing about a feature."""
    basic = [result for result in subject.checks if topics(result) == ["chat"]]
    counts = Counter(rule for result in basic for rule in _must_rules(result))
    return {rule for rule, count in counts.items() if count >= GENERAL_SHARE * len(basic)}


def _feature_state(name: str, results: list[CaseResult], general: set[str]) -> State:
    judged = [result for result in results if result.exercised]
    failing = [result for result in judged if result.outcome in (Outcome.FAIL, Outcome.WAIVED)]
    if not judged:
        return _unjudged_state(results)
    if not failing:
        if name in judged[0].features and not feature_works(name, judged):
            return State("Not shown", "unknown")
        gaps = any(result.outcome in (Outcome.UNSUPPORTED, Outcome.ERROR) for result in results)
        return State("In part", "note") if gaps else State("Works", "good")
    rules, passed = _must_rules(*failing), len(judged) - len(failing)
    if rules and rules <= general and all(r.features and not r.reason for r in failing):
        return State("Affected", "note")
    return State(f"{passed} of {len(judged)} pass", "warn") if passed else State("Broken", "bad")


def _keyword_state(results: list[CaseResult]) -> State:
    if not any(result.exercised for result in results):
        return _unjudged_state(results)
    if any(rule.startswith(SCHEMA_RULES) for rule in _must_rules(*results)):
        return State("Ignored", "bad")
    if any(result.outcome == Outcome.UNSUPPORTED for result in results):
        return State("In part", "note")
    if any(result.exercised and not result.reason for result in results):
        return State("Enforced", "good")
    if any(rule.startswith("http.") for rule in _must_rules(*results)):
        return State("Broken", "bad")
    return State("Inconclusive", "unknown")  # it stopped short, and failed for another fault


def _unjudged_state(results: list[CaseResult]) -> State:
    outcomes = {result.outcome for result in results}
    if Outcome.UNSUPPORTED in outcomes:
        return State("Unsupported", "quiet")
    if Outcome.ERROR in outcomes:
        return State("Error", "unknown")
    return State("Inconclusive", "unknown") if outcomes else State("Not run", "quiet")
