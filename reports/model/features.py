"""Rates each provider's features and JSON Schema keywords, for the tables of what works where.

A fault counts against the feature that a user would name. Counting failed cases would let one
missing `[DONE]` fail every feature that streams.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.results import NOT_SERVED, CaseResult, Level, Outcome, enough_answered
from llmconform.harness.rules import RULES
from llmconform.harness.rules.core.registry import ERRORS, STREAMING, USAGE
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.criteria import feature_works
from llmconform.harness.wording import plural
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.feature_names import CHAT, topics

SDK_RULE = "sdk.helpers"
# The rules that break when a value does not fit its schema. Any other fault is beside the point.
SCHEMA_RULES = {"structured.strict-schema", "tool.strict-arguments"}
NO_JSON = "structured.json"  # with no JSON to validate, a keyword is neither kept nor broken
BASICS = {CHAT, STREAMING, USAGE, ERRORS}  # what every provider must have


class State(NamedTuple):
    """A word, and the tone that gives it an icon and a colour."""

    word: str
    tone: str  # good, warn, bad, note, unknown or quiet


class Health(Enum):
    """What a cell of a matrix can say: its word, its tone and its meaning. The worst is first."""

    BROKEN = "Broken", "bad", "Most of its requests fail, or it is accepted and ignored."
    FAULTY = "Faults", "bad", "It works at times, and has this many faults."
    IGNORED = "Ignored", "bad", "The keyword is accepted, and output can still break it."
    AFFECTED = "Affected", "note", "Some of its cases fail, but only on another feature's fault."
    IN_DOUBT = "Works, with doubts", "warn", "Some output was damaged, but no fault was proven."
    WARNED = "Warnings", "warn", "It works, and departs from the API in this many lesser ways."
    IN_PART = "Partly refused", "note", "Some of its requests get a clear error. The others work."
    WORKS = "Works", "good", "It was seen to work, and nothing went wrong."
    ENFORCED = "Enforced", "good", "The output kept to the keyword."
    NOT_SHOWN = "Not seen to work", "unknown", "No reply showed whether it works."
    NOT_OFFERED = (
        "Not offered",
        "quiet",
        "The server refuses it with a clear error. That is no fault.",
    )
    NOT_RUN = "Not run", "quiet", "The API has no such feature, or none of its cases was chosen."

    def __init__(self, word: str, tone: str, meaning: str) -> None:
        self.word, self.tone, self.meaning = word, tone, meaning


SOUND = (Health.WARNED, Health.IN_PART, Health.WORKS)
WORKING = (Health.IN_DOUBT, *SOUND)


class Cell(NamedTuple):
    """One provider's feature or keyword, with the cases that are the reason for its health."""

    health: Health
    cases: Sequence[CaseResult] = ()
    findings: int = 0

    @property
    def state(self) -> State:
        words = {
            Health.FAULTY: plural(self.findings, "fault"),
            Health.WARNED: f"Works, {plural(self.findings, 'warning')}",
        }
        return State(words.get(self.health, self.health.word), self.health.tone)


class Blame(NamedTuple):
    """A finding that counts against a feature, and the cases for which it does."""

    cause: Cause
    cases: list[CaseResult]


@dataclass
class FeatureReport:
    """One provider's cases of one feature, and the findings that count against it."""

    name: str
    results: list[CaseResult] = field(default_factory=list)
    faults: list[Blame] = field(default_factory=list)
    warnings: list[Blame] = field(default_factory=list)

    @cached_property
    def cell(self) -> Cell:
        judged = [result for result in self.results if result.exercised]
        failing = [result for result in judged if _must_rules(result)]
        if judged and not self._seen_to_work(judged):
            if unserved := [one for one in failing if NOT_SERVED in _must_rules(one)]:
                return _blamed_cell(Health.BROKEN, self.faults, unserved)
            if self.faults:
                return _blamed_cell(Health.BROKEN, self.faults)
            return Cell(Health.NOT_SHOWN, self.results)
        if self.faults:
            return _blamed_cell(Health.FAULTY, self.faults)
        if not judged:
            return _unjudged_cell(self.results)
        if failing:
            return Cell(Health.AFFECTED, failing)
        if losses := [blame for blame in self.warnings if blame.cause.damages_output]:
            return _blamed_cell(Health.IN_DOUBT, losses)
        if self.warnings:
            return _blamed_cell(Health.WARNED, self.warnings)
        if refused := [one for one in self.results if one.outcome == Outcome.UNSUPPORTED]:
            return Cell(Health.IN_PART, refused)
        return Cell(Health.WORKS, self.results)

    def _seen_to_work(self, judged: list[CaseResult]) -> bool:
        if self.name in judged[0].features:
            return feature_works(self.name, judged)
        served = sum(NOT_SERVED not in _must_rules(result) for result in judged)
        return enough_answered(served, len(judged))


def _blamed_cell(health: Health, blames: list[Blame], more: Sequence[CaseResult] = ()) -> Cell:
    return Cell(health, [*(case for one in blames for case in one.cases), *more], len(blames))


def _unjudged_cell(results: list[CaseResult]) -> Cell:
    if refused := [result for result in results if result.outcome == Outcome.UNSUPPORTED]:
        return Cell(Health.NOT_OFFERED, refused)
    return Cell(Health.NOT_SHOWN if results else Health.NOT_RUN, results)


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


def feature_reports(
    results: Sequence[CaseResult], faults: Iterable[Cause], warnings: Iterable[Cause] = ()
) -> dict[str, FeatureReport]:
    """Returns a report on each feature that has a case, or a finding against it."""
    reports: dict[str, FeatureReport] = {}
    for result in map(_as_refusal, results):
        for name in topics(result):
            reports.setdefault(name, FeatureReport(name)).results.append(result)
    for cause in faults:
        for name, cases in _features_to_blame(cause, results).items():
            reports.setdefault(name, FeatureReport(name)).faults.append(Blame(cause, cases))
    for cause in warnings:
        for name, cases in _features_to_blame(cause, results).items():
            if name in reports:  # a warning alone does not show that a feature works
                reports[name].warnings.append(Blame(cause, cases))
    return reports


def _features_to_blame(cause: Cause, results: Sequence[CaseResult]) -> dict[str, list[CaseResult]]:
    """Returns the features that a finding counts against, each with its share of the cases."""
    id, rule = cause.broken.rule, RULES.get(cause.broken.rule)  # a user's may not be loaded
    broke = set(cause.broken.cases)
    cases = [result for result in results if result.case in broke]
    if id == SDK_RULE:  # which counts only where no other rule names the fault
        cases = [case for case in cases if _must_rules(case) == {SDK_RULE}]
    elif cause.broken.level is Level.MUST:  # and not where the same rule is only a SHOULD
        cases = [case for case in cases if id in _must_rules(case)]
    basic = [case for case in cases if _is_basic(case)]
    # A fault of the wire format is a feature's own only if the simplest requests are free of it.
    is_per_case = id == NOT_SERVED or id.startswith("puppet.") or bool(rule and rule.by_case)
    was_ruled_out = not basic and any(_is_basic(one) and one.exercised for one in results)
    only_streams = all("stream" in case.case for case in basic or cases)
    blamed, rest = defaultdict(list), []
    for case in cases:
        ignored = [name for name in rule.shows_ignored if name in case.features] if rule else []
        named = next(iter(ignored), rule and rule.feature)
        is_own = (
            topics(case)
            and not _is_basic(case)
            and (is_per_case or was_ruled_out or not (named or basic))
        )
        if is_own and named in (None, STREAMING):
            rest.append(case)
        else:
            blamed[named or _basic_feature(case, is_per_case, only_streams)].append(case)
    for name, own in _by_shared_feature(rest):
        blamed[name] += own
    return blamed


def _is_basic(case: CaseResult) -> bool:
    return not BASICS.isdisjoint(topics(case))


def _basic_feature(case: CaseResult, is_per_case: bool, only_streams: bool) -> str:
    if is_per_case and topics(case) in ([USAGE], [ERRORS]) and not only_streams:
        return topics(case)[0]
    return STREAMING if only_streams else CHAT


def _by_shared_feature(cases: list[CaseResult]) -> Iterator[tuple[str, list[CaseResult]]]:
    """Divides cases among as few features as will do. Of equals, any other goes before tools."""
    while cases:
        counts = Counter(name for case in cases for name in topics(case))
        name = max(counts, key=lambda name: (counts[name], name != Feature.TOOLS))
        yield name, [case for case in cases if name in topics(case)]
        cases = [case for case in cases if name not in topics(case)]


def keyword_cells(results: Iterable[CaseResult]) -> dict[str, Cell]:
    """Returns a cell for each JSON Schema keyword that was tried."""
    by_keyword = defaultdict(list)
    for result in results:
        if result.keyword:
            by_keyword[result.keyword].append(_as_refusal(result))
    return {keyword: _keyword_cell(own) for keyword, own in by_keyword.items()}


def _keyword_cell(results: list[CaseResult]) -> Cell:
    if not any(result.exercised for result in results):
        return _unjudged_cell(results)
    if ignored := [result for result in results if _must_rules(result) & SCHEMA_RULES]:
        return Cell(Health.IGNORED, ignored)
    if refused := [result for result in results if result.outcome == Outcome.UNSUPPORTED]:
        return Cell(Health.IN_PART, refused)
    if unserved := [result for result in results if NOT_SERVED in _must_rules(result)]:
        return Cell(Health.BROKEN, unserved)
    if any(r.exercised and not r.reason and NO_JSON not in _must_rules(r) for r in results):
        return Cell(Health.ENFORCED, results)
    return Cell(Health.NOT_SHOWN, results)  # it failed for another fault
