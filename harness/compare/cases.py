"""What changed in one case, with both runs held to today's rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.store.run import Run
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import as_dict, as_list

COMPARED_LEVELS = (Level.MUST, Level.SHOULD)


class Change(StrEnum):
    NEW = "new"
    FIXED = "fixed"
    UNCHANGED = "unchanged"
    UNMATCHED = "unmatched"  # the baseline could not have shown it
    UNCHECKED = "unchecked"  # in the baseline, and the new run reached no verdict on its case


@dataclass(frozen=True)
class FindingChange:
    change: Change
    case: str
    finding: Finding


class CaseRun(NamedTuple):
    """A case, and the run that holds its exchanges."""

    result: CaseResult
    run: Run

    def stored(self) -> dict[str, Finding]:
        return {f.rule: f for f in reversed(self.result.findings) if f.level in COMPARED_LEVELS}

    def judged_again(self) -> dict[str, Finding]:
        if self.result.outcome == Outcome.ERROR:  # its last reply was about our account or quota
            return self.stored()
        names = [*self.result.exchanges, *(finding.exchange for finding in self.result.findings)]
        kept = [
            self.run.exchanges[name] for name in dict.fromkeys(names) if name and self.has(name)
        ]
        found = [finding for exchange in kept for finding in judge(Reply(exchange), sdk=False)]
        return {f.rule: f for f in reversed(found) if f.level in COMPARED_LEVELS}

    def has(self, exchange: str | None) -> bool:
        return exchange in self.run.exchanges

    def can_judge_again(self, finding: Finding) -> bool:
        """Not so for a rule that takes several requests, or one from a user's own conftest."""
        rule = RULES.get(finding.rule)
        return bool(rule and rule.check and self.has(finding.exchange))


def finding_changes(old: CaseRun | None, new: CaseRun) -> Iterator[FindingChange]:
    case, reported = new.result.case, new.stored()
    if old is None:
        yield from (FindingChange(Change.UNMATCHED, case, found) for found in reported.values())
        return
    seen_now = new.judged_again()
    from_the_case = reported.keys() - seen_now.keys()
    before = old.judged_again() | {
        rule: finding
        for rule, finding in old.stored().items()
        if rule in from_the_case or not old.can_judge_again(finding)
    }
    for rule, finding in (before | reported).items():
        if rule not in before:
            new_rule = rule in from_the_case and _is_new_rule(rule, old.run)
            undecided = rule in from_the_case and old.result.outcome == Outcome.INCONCLUSIVE
            unmatched = new_rule or undecided or _is_new_request(finding.exchange, old, new)
            change = Change.UNMATCHED if unmatched else Change.NEW
        elif rule in reported or rule in seen_now:
            change = Change.UNCHANGED
        else:
            change = Change.FIXED if _ran_to_its_end(new.result) else Change.UNCHECKED
        yield FindingChange(change, case, finding)


def lost_support(old: CaseRun, new: CaseRun) -> bool:
    """Whether what was served is now refused. A crash that became a clean refusal is no loss."""
    if new.result.outcome != Outcome.UNSUPPORTED:
        return False
    crashed = any(finding.rule == "http.request-served" for finding in old.result.findings)
    served = not crashed and old.result.outcome not in (Outcome.UNSUPPORTED, Outcome.ERROR)
    return served and not _is_new_request(next(reversed(new.result.exchanges), None), old, new)


def _ran_to_its_end(result: CaseResult) -> bool:
    """A case that stopped short gives a reason, even where a broken rule decided its outcome."""
    return result.exercised and not result.reason


def _is_new_rule(rule: str, baseline: Run) -> bool:
    return bool(baseline.manifest.rules) and rule not in baseline.manifest.rules


def _is_new_request(exchange: str | None, old: CaseRun, new: CaseRun) -> bool:
    """Whether an upgrade changed the case, and `exchange` is a request that it added."""
    if old.run.release == new.run.release or not _ran_to_its_end(old.result):
        return False
    evidence = new.run.exchanges.get(exchange or "")
    sent = [old.run.exchanges[name] for name in old.result.exchanges if old.has(name)]
    if evidence is None or not sent or new.run.manifest.command == "bench":
        return False
    return _gist(evidence.request) not in [_gist(exchange.request) for exchange in sent]


def _gist(request: Request) -> tuple[Any, ...]:
    """A request without the parts that come from the server: its model, and the model's turns."""
    params = {name: value for name, value in request.params.items() if name != "model"}
    params["messages"] = [
        message
        for message in as_list(params.get("messages"))
        if as_dict(message).get("role") not in ("assistant", "tool")
    ]
    return request.method, request.endpoint, request.raw, params
