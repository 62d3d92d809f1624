"""Applies every rule to one reply."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from types import GeneratorType

from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding, Level
from llmconform.harness.rules.registry import (
    RULES,
    Breach,
    Check,
    Rule,
    Scope,
    better_causes,
    crash_site,
)
from llmconform.harness.rules.sdk.symptoms import with_sdk_symptoms
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Expect

LEVELS = list(Level)
_Checks = dict[Scope, list[tuple[Rule, Check]]]
_GROUPED: dict[tuple[str, bool], tuple[list[Rule], _Checks]] = {}


class RuleCrashError(SetupError):
    """A rule raised, which says nothing of the provider. `findings` are the other rules'."""

    def __init__(self, message: str, findings: list[Finding] | None = None) -> None:
        super().__init__(message)
        self.findings = findings or []


@dataclass(slots=True)
class _Hearing:
    """What the rules have said of one reply so far."""

    reply: Reply
    found: dict[str, Finding] = field(default_factory=dict)
    crashes: list[str] = field(default_factory=list)


def judge(reply: Reply, *, sdk: bool = True) -> list[Finding]:
    """At most one finding a rule, worst first. `sdk=False` skips the replay through the SDK."""
    return judge_each([reply], sdk=sdk)[0]


def judge_each(replies: Iterable[Reply], *, sdk: bool) -> list[list[Finding]]:
    """Takes one rule at a time through all the replies, while the processor has its code cached."""
    hearings = [_Hearing(reply) for reply in replies]
    alike: dict[tuple[str, bool], list[_Hearing]] = {}
    for hearing in hearings:
        ordered = hearing.reply.exchange.expect is Expect.FAILED  # so it is no fault of the reply
        alike.setdefault((hearing.reply.dialect.name, ordered), []).append(hearing)
    for (dialect, ordered), group in alike.items():
        for scope, checks in _checks_by_scope(dialect, only_gateway=ordered).items():
            if subjects := _within(scope, checks[0][0], group):
                _apply(checks, subjects)
    return [_findings(hearing, sdk=sdk) for hearing in hearings]


def _within(scope: Scope, first_rule: Rule, hearings: list[_Hearing]) -> list[_Hearing]:
    subjects = []
    for hearing in hearings:
        try:
            if scope(hearing.reply):
                subjects.append(hearing)
        except Exception as error:
            hearing.crashes.append(_crash_report(first_rule, hearing.reply, error))
    return subjects


def _apply(checks: list[tuple[Rule, Check]], hearings: list[_Hearing]) -> None:
    for rule, check in checks:
        for hearing in hearings:
            try:
                result: object = check(hearing.reply)
                if type(result) is GeneratorType:  # the usual case, and the quickest to tell
                    result = next(result, None)
                if result is not None and (breach := _first_breach(result)):
                    hearing.found[rule.id] = rule.finding(breach, hearing.reply.exchange.id)
            except Exception as error:
                hearing.crashes.append(_crash_report(rule, hearing.reply, error))


def _findings(hearing: _Hearing, *, sdk: bool) -> list[Finding]:
    reply, found = hearing.reply, hearing.found
    in_order = [found[id] for id in RULES if id in found] if found else []
    causes = [finding for finding in in_order if not _explained(finding, reply, found)]
    findings = sorted(causes, key=lambda finding: LEVELS.index(finding.level))
    if sdk:
        findings = with_sdk_symptoms(reply, findings)
    if hearing.crashes:
        raise RuleCrashError(hearing.crashes[0], findings)
    return findings


def _checks_by_scope(dialect: str, *, only_gateway: bool) -> _Checks:
    """Kept until a rule is added or removed, since a benchmark asks for each of its replies."""
    rules = list(RULES.values())
    grouped_from, checks = _GROUPED.get((dialect, only_gateway), ([], {}))
    if rules != grouped_from:
        checks = {}
        for rule in rules:
            is_spoken = rule.dialects is None or dialect in rule.dialects
            if rule.check and is_spoken and (rule.area == "gateway" or not only_gateway):
                checks.setdefault(rule.on, []).append((rule, rule.check))
        _GROUPED[dialect, only_gateway] = rules, checks
    return checks


def _explained(finding: Finding, reply: Reply, broken: Container[str]) -> bool:
    causes = better_causes(finding.rule)
    return any(cause.rule in broken and cause.explains(reply) for cause in causes)


def _first_breach(result: object) -> Breach | str | None:
    if isinstance(result, Iterable) and not isinstance(result, str | Breach):
        result = next(iter(result), None)
    if result is not None and not isinstance(result, str | Breach):
        raise TypeError(f"a rule gives a message, a Breach or None, not {type(result).__name__}")
    return result


def _crash_report(rule: Rule, reply: Reply, error: Exception) -> str:
    own_file = getattr(getattr(rule.check, "__code__", None), "co_filename", None)
    return f"Rule {rule.id} crashed on exchange {reply.exchange.id}: {crash_site(error, own_file)}"
