"""Compares a run with its baseline, for `compare` and `--baseline`. Only what got worse fails.

The findings of both runs' cases are compared under today's rules. compare_speed.py has the timings.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.results import NOT_SERVED, PROBE_CASE, CaseResult, Finding, Level, Outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.stats import sign_test
from llmconform.harness.store.run import SERVE, Run, TargetInfo
from llmconform.harness.store.stages import StoredStage, read_stages
from llmconform.harness.verdict.compare_speed import (
    Limits,
    SpeedChange,
    cache_loss,
    failure_rise,
    speed_changes,
    stage_mismatch,
)
from llmconform.harness.verdict.reasons import UNPROVEN, Reason
from llmconform.harness.verdict.summary import summarise
from llmconform.providers.core.exchange import Exchange, Request
from llmconform.providers.core.jsonvalues import as_dict, as_list

FALSE_ALARM_RATE = 0.01  # the chance of finding a fall in a model that is as good as it was
MIN_FALL = 0.05  # of the cases
STREAM_VARIANT = re.compile(r"\b(plain|stream)\b")
DEFAULT_LIMITS = Limits()
NO_VERDICT = (Outcome.INCONCLUSIVE, Outcome.UNSUPPORTED)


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
        return {f.rule: f for f in reversed(self.result.findings) if f.level.is_fault}

    def rejudged_findings(self) -> dict[str, Finding]:
        if self.result.outcome == Outcome.ERROR:  # its last reply was about the account or quota
            return self.stored_findings()
        kept = self.exchanges(*self.result.exchanges, *(f.exchange for f in self.result.findings))
        found = [finding for exchange in kept for finding in judge(Reply(exchange), sdk=False)]
        return {f.rule: f for f in reversed(found) if f.level.is_fault}

    def exchanges(self, *ids: str | None) -> list[Exchange]:
        """Returns each of these exchanges that the run holds, once."""
        held = self.run.exchanges
        return [held[id] for id in dict.fromkeys(ids) if id and id in held]

    def can_judge_again(self, finding: Finding) -> bool:
        """Returns False for a rule that takes several requests, or is from a user's conftest."""
        rule = RULES.get(finding.rule)
        return bool(rule and rule.check and self.exchanges(finding.exchange))


class ModelScoreChange(NamedTuple):
    """The model's own score in two runs. It falls when a weaker model is swapped in, say."""

    before: int
    after: int
    cases: int
    lost: list[str]
    is_clear_fall: bool


@dataclass
class TargetComparison:
    """The changes in one provider between the baseline and the new run."""

    name: str
    strict: bool = False
    findings: list[FindingChange] = field(default_factory=list)
    lost_cases: list[CaseResult] = field(default_factory=list)  # served before, now unsupported
    missing_cases: list[str] = field(default_factory=list)
    new_cases: list[str] = field(default_factory=list)
    speed: list[SpeedChange] = field(default_factory=list)
    failing_stages: list[str] = field(default_factory=list)  # a sentence each
    model_score: ModelScoreChange | None = None
    blockers: list[str] = field(default_factory=list)  # why the runs cannot be compared
    notes: list[str] = field(default_factory=list)

    def is_regression(self, item: FindingChange) -> bool:
        return item.finding.fails(self.strict) and item.change == Change.NEW

    @property
    def regressed(self) -> bool:
        slower = any(change.regressed for change in self.speed)
        broke = any(map(self.is_regression, self.findings))
        weaker = bool(self.model_score and self.model_score.is_clear_fall)
        return broke or slower or weaker or bool(self.lost_cases or self.failing_stages)


@dataclass(frozen=True)
class Comparison:
    targets: list[TargetComparison]
    blockers: list[str]
    notes: list[str]

    @property
    def exit_status(self) -> int:
        """Returns 1 on a regression, or else 2 if the runs cannot be compared in full, or 0."""
        if any(target.regressed for target in self.targets):
            return 1
        blocked = any(target.blockers or target.missing_cases for target in self.targets)
        return 2 if blocked or self.blockers else 0


@dataclass
class _Side:
    """One provider's part of one of the two runs."""

    run: Run
    info: TargetInfo
    cases: dict[str, CaseRun]
    stages: dict[str, StoredStage]


def compare(baseline: Run, new: Run, limits: Limits = DEFAULT_LIMITS) -> Comparison:
    """Compares each provider that the two runs share."""
    if "fidelity" in (baseline.manifest.command, new.manifest.command):
        return Comparison([], ["Fidelity runs are compared by `fidelity --reference RUN`."], [])
    if SERVE in (baseline.manifest.command, new.manifest.command):
        return Comparison([], ["A run of `serve` holds no cases or stages to compare."], [])
    before, after = _sides(baseline), _sides(new)
    if len(before) == len(after) == 1:  # ports change in CI, and labels with them
        before = dict(zip(after, before.values(), strict=True))
    names = [name for name in after if name in before]
    unproven = {part.info.name: part.reasons_of(*UNPROVEN) for part in summarise(new).targets}
    targets = [_compare_target(before[n], after[n], unproven[n], limits, len(names)) for n in names]
    runs = {"baseline": baseline, "new run": new}
    blockers = [f"The {role} is partial." for role, run in runs.items() if run.partial]
    blockers += [f"The new run lacks {name}." for name in before if name not in names]
    if len({"upstream" in run.manifest.settings for run in runs.values()}) > 1:
        blockers.append("Only one of the two runs saw behind the gateway, with --upstream.")
    blockers += [] if names else ["The two runs have no provider label in common."]
    notes = [f"{name} has no baseline." for name in after if name not in names]
    return Comparison(targets, blockers, notes + _differences(baseline, new))


def _sides(run: Run) -> dict[str, _Side]:
    results, stages, sides = run.results(), read_stages(run), {}
    for info in run.manifest.targets:
        cases = {one.case: CaseRun(one, run) for one in results if one.target == info.name}
        sides[info.name] = _Side(run, info, cases, stages[info.name])
    return sides


def _compare_target(
    old: _Side, new: _Side, unproven: list[Reason], limits: Limits, target_count: int
) -> TargetComparison:
    target = TargetComparison(new.info.name, strict=new.run.strict)
    if old.info.dialect != new.info.dialect:
        target.blockers.append(f"The API changed from {old.info.dialect} to {new.info.dialect}.")
        return target
    if old.run.is_rate_search and new.run.is_rate_search:
        # Two searches try different rates, and overload proves nothing, so those stages go.
        sustained = {name for name, stage in old.stages.items() if stage.row["meets_slo"]}
        dropped = old.stages.keys() - (sustained & new.stages.keys())
        old.stages = {name: one for name, one in old.stages.items() if name not in dropped}
        old.cases = {id: one for id, one in old.cases.items() if one.result.stage not in dropped}
    _compare_probes(target, old, new)
    _compare_cases(target, old, new)
    target.blockers += (reason.sentence for reason in unproven)
    pairs = _stage_pairs(target, old.stages, new.stages)
    remark = f"The model changed from {old.info.model} to {new.info.model}"
    if old.info.model == new.info.model:  # timings depend on the model, and rules do not
        target.speed = speed_changes(pairs, limits, target_count)
    elif pairs:
        target.blockers.append(f"{remark}, so the timings cannot be compared.")
    else:
        target.notes.append(f"{remark}, and another model may provoke other faults.")
    if not (pairs or _judged(old.cases) & _judged(new.cases)):
        target.blockers.append("The two runs have no judged case or stage in common.")
    return target


def _compare_probes(target: TargetComparison, old: _Side, new: _Side) -> None:
    """Compares the probes, which have a result only in a run where the server failed one."""
    old.cases.pop(PROBE_CASE, None)
    if failed := new.cases.pop(PROBE_CASE, None):
        probes = map(Reply, old.run.probes(old.info.name))
        failed_before = any(classify_failure(probe) is FailureCause.SERVER for probe in probes)
        change = Change.UNCHANGED if failed_before else Change.NEW
        findings = failed.stored_findings().values()
        target.findings += (FindingChange(change, PROBE_CASE, finding) for finding in findings)


def _compare_cases(target: TargetComparison, old: _Side, new: _Side) -> None:
    """Compares the cases, without those that the new run's options left out."""
    left_out, after = set(new.run.manifest.left_out), new.cases
    before = {case: one for case, one in old.cases.items() if case not in left_out}
    if len(before) < len(old.cases):
        target.notes.append(
            f"A selection: {len(before):,} of the baseline's {len(old.cases):,} cases are compared."
        )
    target.missing_cases = sorted(before.keys() - after.keys())
    target.model_score = model_score_change(before, after)
    target.new_cases = sorted(after.keys() - before.keys())
    baseline_errors, undecided = [], []
    for case, now in sorted(after.items()):
        was = before.get(case)
        changes = list(finding_changes(was, now))
        if now.result.outcome == Outcome.ERROR:
            target.missing_cases.append(case)
        if was and was.result.outcome == Outcome.ERROR and any(map(target.is_regression, changes)):
            baseline_errors.append(case)
            changes = list(finding_changes(None, now))
        elif was and lost_support(was, now):
            target.lost_cases.append(now.result)
        elif was and was.result.exercised and now.result.outcome in NO_VERDICT:
            undecided.append(case)
        target.findings += changes
    if baseline_errors:
        cases = ", ".join(baseline_errors)
        target.blockers.append(f"Failing now, and an error in the baseline: {cases}.")
    if undecided:
        target.notes.append(f"Judged in the baseline, and not now: {', '.join(undecided)}.")
    for feature in sorted(_features_judged(before) - _features_judged(after)):
        if any(feature in after[case].result.features for case in undecided):
            target.blockers.append(f"No case of the feature {feature} reaches a verdict now.")


def _judged(cases: dict[str, CaseRun]) -> set[str]:
    return {name for name, case in cases.items() if case.result.exercised}


def _features_judged(cases: dict[str, CaseRun]) -> set[str]:
    return {feature for name in _judged(cases) for feature in cases[name].result.features}


def _stage_pairs(
    target: TargetComparison, before: dict[str, StoredStage], after: dict[str, StoredStage]
) -> list[tuple[StoredStage, StoredStage]]:
    """Returns the stages whose timings can be compared, and reports the others in `target`."""
    pairs = []
    for name, old in before.items():
        new = after.get(name)
        if new and (rise := failure_rise(old.row, new.row)):
            target.failing_stages.append(f"Stage {name}: {rise}.")
        if new and not (reason := stage_mismatch(old, new)):
            pairs.append((old, new))
            if loss := cache_loss(old.row, new.row):
                target.failing_stages.append(f"Stage {name}: {loss}.")
        else:
            target.blockers.append(f"Stage {name}: {reason if new else 'the new run lacks it'}.")
    return pairs


def _differences(baseline: Run, new: Run) -> list[str]:
    def facts(run: Run) -> dict[str, object]:
        machine = run.manifest.environment.get("machine")
        seed = run.manifest.seed if run.manifest.command == "check" else None
        return {"llmconform release": run.release, "seed": seed, "client's machine": machine}

    before, after = facts(baseline), facts(new)
    return [
        f"The {name} changed from {was} to {after[name]}."
        for name, was in before.items()
        if was != after[name] and None not in (was, after[name])
    ]


# One case in both runs


def finding_changes(old: CaseRun | None, new: CaseRun) -> Iterator[FindingChange]:
    """Yields what became of each rule that either run of a case broke."""
    case, reported = new.result.case, new.stored_findings()
    if old is None:
        yield from (FindingChange(Change.UNMATCHED, case, found) for found in reported.values())
        return
    seen_now = new.rejudged_findings()
    from_the_case = reported.keys() - seen_now.keys()  # no one stored exchange shows these
    before = old.rejudged_findings() | {
        rule: finding
        for rule, finding in old.stored_findings().items()
        if rule in from_the_case or not old.can_judge_again(finding)
    }
    for rule, finding in (before | reported).items():
        if rule not in before:
            is_new_rule = old.run.manifest.rules and rule not in old.run.manifest.rules
            undecided = old.result.outcome == Outcome.INCONCLUSIVE
            untried = rule in from_the_case and (is_new_rule or undecided)
            unmatched = untried or _is_new_request(finding.exchange, old, new)
            change = Change.UNMATCHED if unmatched else Change.NEW
        elif rule in reported or rule in seen_now:
            change = Change.UNCHANGED
        else:
            change = Change.FIXED if _ran_to_its_end(new.result) else Change.UNCHECKED
        yield FindingChange(change, case, finding)


def lost_support(old: CaseRun, new: CaseRun) -> bool:
    """Returns whether what was served is now refused. Refusing what once crashed is no loss."""
    if new.result.outcome != Outcome.UNSUPPORTED:
        return False
    crashed = any(finding.rule == NOT_SERVED for finding in old.result.findings)
    served = not crashed and _reached_model(old.result)
    return served and not _is_new_request(next(reversed(new.result.exchanges), None), old, new)


def _ran_to_its_end(result: CaseResult) -> bool:
    """Returns False for a case with a reason for stopping, even if a broken rule failed it."""
    return result.exercised and not result.reason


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


# The model's own score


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
