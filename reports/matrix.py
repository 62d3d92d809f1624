"""What works where: features and JSON Schema keywords, by provider."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llmconform.harness.results import CaseResult, Level, Outcome
from llmconform.providers.config import Feature
from llmconform.reports.subjects import State, Subject
from llmconform.reports.words import Share

# The rules that break when output does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = ("structured.", "tool.strict")
BASIC_AREA = "chat"


class Cell(NamedTuple):
    state: State
    passed: Share


class MatrixRow(NamedTuple):
    name: str
    cells: list[Cell]  # one a subject


def topics(result: CaseResult) -> list[str]:
    """A case's features, or else its area, which every provider must have."""
    return result.features or [result.case.partition("/")[0]]


def feature_matrix(subjects: Sequence[Subject]) -> list[MatrixRow]:
    places: dict[str, int] = {feature: place for place, feature in enumerate(Feature)}
    rows = _matrix(subjects, topics, _feature_state)
    return sorted(rows, key=lambda row: places.get(row.name, -1))


def keyword_matrix(subjects: Sequence[Subject]) -> list[MatrixRow]:
    return _matrix(subjects, lambda result: filter(None, [result.keyword]), _keyword_state)


def _matrix(
    subjects: Sequence[Subject],
    names: Callable[[CaseResult], Iterable[str]],
    state: Callable[[list[CaseResult], Subject], State],
) -> list[MatrixRow]:
    def cell(results: list[CaseResult], subject: Subject) -> Cell:
        passed = sum(result.outcome in (Outcome.PASS, Outcome.WARN) for result in results)
        judged = any(result.exercised for result in results)
        shown = state(results, subject) if judged else _unjudged_state(results)
        return Cell(shown, Share(passed, len(results)))

    groups: dict[str, list[list[CaseResult]]] = defaultdict(lambda: [[] for _ in subjects])
    for column, subject in enumerate(subjects):
        for result in subject.checks:
            for name in names(result):
                groups[name][column].append(result)
    return [
        MatrixRow(name, [*map(cell, groups[name], subjects)])
        for name in sorted(groups, key=str.lower)
    ]


def _must_rules(results: Iterable[CaseResult]) -> set[str]:
    return {f.rule for result in results for f in result.findings if f.level == Level.MUST}


def _feature_state(results: list[CaseResult], subject: Subject) -> State:
    counts = Counter(result.outcome for result in results)
    if failing := [r for r in results if r.outcome in (Outcome.FAIL, Outcome.WAIVED)]:
        # A fault of every stream, say, fails cases everywhere and tells nothing about a feature.
        general = _must_rules(r for r in subject.checks if topics(r) == [BASIC_AREA])
        own, cut_short = _must_rules(failing), any(result.reason for result in failing)
        if own and own <= general and not cut_short and topics(failing[0]) != [BASIC_AREA]:
            return State("Affected", "note")
        some_work = counts[Outcome.PASS] or counts[Outcome.WARN]
        return State("Faults", "warn") if some_work else State("Broken", "bad")
    if counts[Outcome.UNSUPPORTED] or counts[Outcome.ERROR]:
        return State("In part", "note")
    return State("Works", "good")


def _keyword_state(results: list[CaseResult], _: Subject) -> State:
    if any(rule.startswith(SCHEMA_RULES) for rule in _must_rules(results)):
        return State("Ignored", "bad")
    if any(result.outcome == Outcome.UNSUPPORTED for result in results):
        return State("In part", "note")
    if any(result.exercised and not result.reason for result in results):
        return State("Enforced", "good")
    return State("Fails", "bad")  # every case stopped short on some other fault


def _unjudged_state(results: list[CaseResult]) -> State:
    outcomes = {result.outcome for result in results}
    if Outcome.UNSUPPORTED in outcomes:
        return State("Unsupported", "quiet")
    if Outcome.ERROR in outcomes:
        return State("Error", "unknown")
    return State("Inconclusive", "unknown") if outcomes else State("Not run", "quiet")
