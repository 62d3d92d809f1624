"""Applies every rule to one reply."""

from collections.abc import Container, Iterable
from types import GeneratorType

from llmconform.harness.reply import Reply
from llmconform.harness.results import Finding, Level
from llmconform.harness.rules.registry import RULES, Breach, Rule, Scope, better_causes, crash_site
from llmconform.harness.sdk.symptoms import with_sdk_symptoms
from llmconform.providers.errors import SetupError
from llmconform.providers.exchange import Expect

LEVELS = list(Level)


class RuleCrashError(SetupError):
    """A rule raised, which says nothing of the provider. `findings` are the other rules'."""

    def __init__(self, message: str, findings: list[Finding] | None = None) -> None:
        super().__init__(message)
        self.findings = findings or []


def judge(reply: Reply, *, sdk: bool = True) -> list[Finding]:
    """At most one finding a rule, worst first. `sdk=False` skips the replay through the SDK."""
    found: dict[str, Finding] = {}
    in_scope: dict[Scope, bool] = {}
    crashes = []
    dialect, ordered = reply.dialect.name, reply.exchange.expect is Expect.FAILED
    for rule in RULES.values():
        if rule.check is None or (rule.dialects is not None and dialect not in rule.dialects):
            continue
        if ordered and rule.area != "gateway":
            continue  # what is wrong with the reply was ordered
        try:
            if (applies := in_scope.get(rule.on)) is None:
                applies = in_scope[rule.on] = bool(rule.on(reply))
            if not applies:
                continue
            result: object = rule.check(reply)
            if type(result) is GeneratorType:  # the usual case, and the quickest to tell
                result = next(result, None)
            if result is not None and (breach := _first_breach(result)):
                found[rule.id] = rule.finding(breach, reply.exchange.id)
        except Exception as error:
            crashes.append(_crash_report(rule, reply, error))
    causes = [f for f in found.values() if not _explained(f, reply, found)]
    findings = sorted(causes, key=lambda finding: LEVELS.index(finding.level))
    if sdk:
        findings = with_sdk_symptoms(reply, findings)
    if crashes:
        raise RuleCrashError(crashes[0], findings)
    return findings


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
