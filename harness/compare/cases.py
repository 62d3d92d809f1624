"""Compares the cases of two runs: their findings under today's rules, and the model's score."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.stats import sign_test
from llmconform.harness.store.run import Run
from llmconform.providers.core.exchange import Exchange, Request
from llmconform.providers.core.jsonvalues import as_dict, as_list

COMPARED_LEVELS = (Level.MUST, Level.SHOULD)
FALSE_ALARM_RATE = 0.01  # the chance of finding a fall in a model that is as good as it was
MIN_FALL = 0.05  # of the cases
STREAM_VARIANT = re.compile(r"\b(plain|stream)\b")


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

    def stored_findings(self) -> dict[str, Finding]:
        return {f.rule: f for f in reversed(self.result.findings) if f.level in COMPARED_LEVELS}

    def rejudged_findings(self) -> dict[str, Finding]:
        if self.result.outcome == Outcome.ERROR:  # its last reply was about the account or quota
            return self.stored_findings()
        kept = self.exchanges(*self.result.exchanges, *(f.exchange for f in self.result.findings))
        found = [finding for exchange in kept for finding in judge(Reply(exchange), sdk=False)]
        return {f.rule: f for f in reversed(found) if f.level in COMPARED_LEVELS}

    def exchanges(self, *ids: str | None) -> list[Exchange]:
        """Returns each of these exchanges that the run holds, once."""
        held = self.run.exchanges
        return [held[id] for id in dict.fromkeys(ids) if id and id in held]

    def can_judge_again(self, finding: Finding) -> bool:
        """Returns False for a rule that takes several requests, or is from a user's conftest."""
        rule = RULES.get(finding.rule)
        return bool(rule and rule.check and self.exchanges(finding.exchange))


def finding_changes(old: CaseRun | None, new: CaseRun) -> Iterator[FindingChange]:
    """Yields what became of each rule that either run of a case broke."""
    case, reported = new.result.case, new.stored_findings()
    if old is None:
        yield from (FindingChange(Change.UNMATCHED, case, found) for found in reported.values())
        return
    seen_now = new.rejudged_findings()
    from_the_case = reported.keys() - seen_now.keys()
    before = old.rejudged_findings() | {
        rule: finding
        for rule, finding in old.stored_findings().items()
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
    """Returns whether what was served is now refused. A crash turned clean refusal is no loss."""
    if new.result.outcome != Outcome.UNSUPPORTED:
        return False
    crashed = any(finding.rule == "http.request-served" for finding in old.result.findings)
    served = not crashed and old.result.outcome not in (Outcome.UNSUPPORTED, Outcome.ERROR)
    return served and not _is_new_request(next(reversed(new.result.exchanges), None), old, new)


def _ran_to_its_end(result: CaseResult) -> bool:
    """Returns False for a case with a reason for stopping, even if a broken rule failed it."""
    return result.exercised and not result.reason


def _is_new_rule(rule: str, baseline: Run) -> bool:
    return bool(baseline.manifest.rules) and rule not in baseline.manifest.rules


def _is_new_request(exchange: str | None, old: CaseRun, new: CaseRun) -> bool:
    """Returns whether an upgrade changed the case, and `exchange` is a request that it added."""
    if old.run.release == new.run.release or not _ran_to_its_end(old.result):
        return False
    evidence = new.run.exchanges.get(exchange or "")
    sent = old.exchanges(*old.result.exchanges)
    if evidence is None or not sent or new.run.manifest.command == "bench":
        return False
    return _client_part(evidence.request) not in [_client_part(one.request) for one in sent]


def _client_part(request: Request) -> tuple[Any, ...]:
    """Returns a request without what the server decides: its model, and the model's turns."""
    params = {name: value for name, value in request.params.items() if name != "model"}
    params["messages"] = [
        message
        for message in as_list(params.get("messages"))
        if as_dict(message).get("role") not in ("assistant", "tool")
    ]
    return request.method, request.endpoint, request.raw, params


class ModelScoreChange(NamedTuple):
    """The model's own score in two runs. It falls when a weaker model is swapped in, say."""

    before: int
    after: int
    cases: int
    lost: list[str]
    is_clear_fall: bool


def model_score_change(
    before: Mapping[str, CaseRun], after: Mapping[str, CaseRun]
) -> ModelScoreChange | None:
    """Compares the scores over the cases that tested the model in either run."""
    pairs = [(before[case].result, after[case].result) for case in sorted(before.keys() & after)]
    rights = {
        old.case: (_is_right(old), _is_right(new))
        for old, new in pairs
        if (old.tests_model or new.tests_model) and _reached_model(old) and _reached_model(new)
    }
    if not rights:
        return None
    # A case's plain and streamed forms ask the same thing, so they are one piece of evidence.
    falls = Counter[str]()
    for case, (was, now) in rights.items():
        falls[STREAM_VARIANT.sub("", case)] += was - now
    worse, better = (sum(sign * fall > 0 for fall in falls.values()) for sign in (1, -1))
    right_before, right_now = (sum(column) for column in zip(*rights.values(), strict=True))
    is_large = right_before - right_now >= MIN_FALL * len(rights)
    is_clear = is_large and sign_test(worse, better) <= FALSE_ALARM_RATE
    lost = [case for case, right in rights.items() if right == (True, False)]
    return ModelScoreChange(right_before, right_now, len(rights), lost, is_clear)


def _reached_model(result: CaseResult) -> bool:
    return result.outcome not in (Outcome.UNSUPPORTED, Outcome.ERROR)


def _is_right(result: CaseResult) -> bool:
    """Returns whether the model did its part. An inconclusive case means that it never did."""
    return result.exercised and not any(f.level == Level.MODEL for f in result.findings)
