"""Applies every rule to one reply."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from types import GeneratorType

from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding, Level
from llmconform.harness.rules.core.registry import (
    RULES,
    Breach,
    Check,
    Rule,
    Scope,
    crash_site,
    suppressors_of,
)
from llmconform.harness.rules.puppet.note import is_replaced
from llmconform.harness.rules.sdk import add_sdk_results
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Expect

LEVELS = list(Level)
MAX_BREACHES = 1000  # of one rule in one reply, among which its different faults are looked for
_Checks = dict[Scope, list[tuple[Rule, Check]]]
_CHECKS_CACHE: dict[tuple[str, bool], tuple[list[Rule], _Checks]] = {}


class RuleCrashError(SetupError):
    """A rule raised, which is no fault of the provider. `findings` holds the other rules'."""

    def __init__(self, message: str, findings: list[Finding] | None = None) -> None:
        super().__init__(message)
        self.findings = findings or []


@dataclass(slots=True)
class _Judgement:
    """The findings and crashes of the rules that have run on one reply so far."""

    reply: Reply
    found: dict[str, list[Finding]] = field(default_factory=dict)  # by rule
    crashes: list[str] = field(default_factory=list)

    def note_crash(self, rule: Rule, error: Exception) -> None:
        own_file = getattr(getattr(rule.check, "__code__", None), "co_filename", None)
        site = crash_site(error, own_file)
        self.crashes.append(f"Rule {rule.id} crashed on exchange {self.reply.exchange.id}: {site}")


def judge(reply: Reply, *, sdk: bool = True, each_fault: bool = False) -> list[Finding]:
    """Returns one finding for each broken rule or, with `each_fault`, for each way of breaking it.

    The worst come first. `sdk=False` skips the SDK replay.
    """
    return judge_each([reply], sdk=sdk, most=MAX_BREACHES if each_fault else 1)[0]


def judge_each(replies: Iterable[Reply], *, sdk: bool, most: int = 1) -> list[list[Finding]]:
    """Judges many replies, one rule at a time so that its code stays in the processor's cache.

    Each rule stops after `most` breaches.
    """
    judgements = [_Judgement(reply) for reply in replies]
    groups: dict[tuple[str, bool], list[_Judgement]] = {}
    for judgement in judgements:
        # A failure that a gateway's upstream was told to make is no fault of the reply.
        forced_failure = judgement.reply.exchange.expect is Expect.FAILED
        groups.setdefault((judgement.reply.dialect.name, forced_failure), []).append(judgement)
    for (dialect, forced_failure), group in groups.items():
        for scope, checks in _checks_by_scope(dialect, only_gateway=forced_failure).items():
            if selected := _in_scope(scope, checks[0][0], group):
                _apply(checks, selected, most)
    return [_findings(judgement, sdk=sdk) for judgement in judgements]


def _in_scope(scope: Scope, first_rule: Rule, judgements: list[_Judgement]) -> list[_Judgement]:
    selected = []
    for judgement in judgements:
        try:
            if scope(judgement.reply):
                selected.append(judgement)
        except Exception as error:
            judgement.note_crash(first_rule, error)
    return selected


def _apply(checks: list[tuple[Rule, Check]], judgements: list[_Judgement], most: int) -> None:
    for rule, check in checks:
        for judgement in judgements:
            try:
                result: object = check(judgement.reply)
                if type(result) is GeneratorType:  # the usual case, and the quickest to tell
                    first = next(result, None)
                    result = None if first is None else chain([first], result)
                if result is not None and (found := _first_of_each(rule, result, judgement, most)):
                    judgement.found[rule.id] = found
            except Exception as error:
                judgement.note_crash(rule, error)


def _findings(judgement: _Judgement, *, sdk: bool) -> list[Finding]:
    reply, found = judgement.reply, judgement.found
    if reply.exchange.puppet:
        found = {id: own for id, own in found.items() if not is_replaced(RULES[id], reply)}
    in_order = [finding for id in RULES for finding in found.get(id, ())] if found else []
    reported = [finding for finding in in_order if not _is_suppressed(finding, reply, found)]
    findings = sorted(reported, key=lambda finding: LEVELS.index(finding.level))
    if sdk:
        findings = add_sdk_results(reply, findings)
    if judgement.crashes:
        raise RuleCrashError(judgement.crashes[0], findings)
    return findings


def _checks_by_scope(dialect: str, *, only_gateway: bool) -> _Checks:
    """Returns a dialect's checks by scope, cached because a benchmark asks very often."""
    rules = list(RULES.values())
    grouped_from, checks = _CHECKS_CACHE.get((dialect, only_gateway), ([], {}))
    if rules != grouped_from:
        checks = {}
        for rule in rules:
            in_dialect = rule.dialects is None or dialect in rule.dialects
            if rule.check and in_dialect and (rule.area == "gateway" or not only_gateway):
                checks.setdefault(rule.on, []).append((rule, rule.check))
        _CHECKS_CACHE[dialect, only_gateway] = rules, checks
    return checks


def _is_suppressed(finding: Finding, reply: Reply, broken: dict[str, list[Finding]]) -> bool:
    """Returns whether another rule names its cause. A lowered breach never hides a MUST."""
    return any(
        other.applies(reply)
        for other in suppressors_of(finding.rule)
        for cause in broken.get(other.rule, ())
        if cause.level is RULES[other.rule].level or finding.level is not Level.MUST
    )


def _first_of_each(rule: Rule, result: object, judgement: _Judgement, most: int) -> list[Finding]:
    """Returns a finding for the first breach of each fault in what a check returned."""
    breaches = result if isinstance(result, Iterable) else [result]
    by_fault: dict[str, Finding] = {}
    for breach in [result] if isinstance(result, str | Breach) else islice(breaches, most):
        if not isinstance(breach, str | Breach | None):
            raise TypeError(
                f"a rule gives a message, a Breach or None, not {type(breach).__name__}"
            )
        if breach:
            finding = rule.finding(breach, judgement.reply.exchange.id)
            by_fault.setdefault(finding.fault, finding)
    return list(by_fault.values())
