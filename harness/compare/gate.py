"""The gate: compares a run with its baseline, and fails only on what got worse."""

from collections import defaultdict
from dataclasses import dataclass, field

from llmconform.harness.compare.cases import (
    CaseRun,
    Change,
    FindingChange,
    ModelScoreChange,
    finding_changes,
    lost_support,
    model_score_change,
)
from llmconform.harness.compare.speed import (
    Limits,
    SpeedChange,
    cache_loss,
    fails_more,
    speed_changes,
    stage_mismatch,
)
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import FailureCause, classify_failure
from llmconform.harness.results import PROBE_CASE, CaseResult, Outcome
from llmconform.harness.store.run import SERVE, Run, TargetInfo
from llmconform.harness.store.stages import StageRow, StoredStage, read_stages
from llmconform.harness.verdict.reasons import UNPROVEN
from llmconform.harness.verdict.summary import summarise

DEFAULT_LIMITS = Limits()
NO_VERDICT = (Outcome.INCONCLUSIVE, Outcome.UNSUPPORTED)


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
        gates = item.finding.gates(self.strict) and item.finding.waived is None
        return gates and item.change == Change.NEW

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


def compare(baseline: Run, new: Run, limits: Limits = DEFAULT_LIMITS) -> Comparison:
    """Compares each provider that the two runs share."""
    if "fidelity" in (baseline.manifest.command, new.manifest.command):
        return Comparison([], ["Fidelity runs are compared by `fidelity --reference RUN`."], [])
    if SERVE in (baseline.manifest.command, new.manifest.command):
        return Comparison([], ["A run of `serve` holds no cases or stages to compare."], [])
    old_targets = {info.name: info for info in baseline.manifest.targets}
    new_targets = {info.name: info for info in new.manifest.targets}
    if len(old_targets) == len(new_targets) == 1:  # ports change in CI, and labels with them
        old_targets = dict(zip(new_targets, old_targets.values(), strict=True))
    names = [name for name in new_targets if name in old_targets]
    before, after = _RunIndex(baseline), _RunIndex(new)
    unproven = {
        part.info.name: [reason.sentence for reason in part.reasons_of(*UNPROVEN)]
        for part in summarise(new).targets
    }
    targets = []
    for name in names:
        old, now = old_targets[name], new_targets[name]
        target = TargetComparison(name, strict=bool(new.manifest.settings.get("strict")))
        targets.append(target)
        if old.dialect != now.dialect:
            target.blockers.append(f"The API changed from {old.dialect} to {now.dialect}.")
            continue
        if _is_search(baseline) and _is_search(new):
            before.keep_sustained_rates(old.name, after.stages[name])
        _compare_probes(target, before, old.name, after.cases[name].pop(PROBE_CASE, None))
        chosen = _chosen(target, before.cases[old.name], new.manifest.left_out)
        _compare_cases(target, chosen, after.cases[name])
        target.blockers += unproven[name]
        pairs = _stage_pairs(target, before.stages[old.name], after.stages[name])
        target.speed = speed_changes(_if_same_model(target, old, now, pairs), limits, len(names))
        if not (pairs or _judged(before.cases[old.name]) & _judged(after.cases[name])):
            target.blockers.append("The two runs have no judged case or stage in common.")
    runs = {"baseline": baseline, "new run": new}
    blockers = [f"The {role} is partial." for role, run in runs.items() if run.partial]
    blockers += [f"The new run lacks {name}." for name in old_targets if name not in names]
    if len({"upstream" in run.manifest.settings for run in runs.values()}) > 1:
        blockers.append("Only one of the two runs saw behind the gateway, with --upstream.")
    blockers += [] if names else ["The two runs have no provider label in common."]
    notes = [f"{name} has no baseline." for name in new_targets if name not in names]
    return Comparison(targets, blockers, notes + _differences(baseline, new))


def _is_search(run: Run) -> bool:
    return bool(run.manifest.settings.get("bench", {}).get("find_rate"))


class _RunIndex:
    """A run's cases and stages, by target and then by name."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.cases: dict[str, dict[str, CaseRun]] = defaultdict(dict)
        for result in run.results():
            self.cases[result.target][result.case] = CaseRun(result, run)
        self.stages = read_stages(run)

    def keep_sustained_rates(self, target: str, tried_again: dict[str, StoredStage]) -> None:
        """Drops the stages of a rate search that missed the SLO or were not tried again.

        Two searches try different rates, and overload proves nothing.
        """
        for name, stage in list(self.stages[target].items()):
            if name not in tried_again or not stage.row["meets_slo"]:
                del self.stages[target][name]
                self.cases[target] = {
                    case: run
                    for case, run in self.cases[target].items()
                    if run.result.stage != name
                }


def _compare_probes(
    target: TargetComparison, before: _RunIndex, label: str, new: CaseRun | None
) -> None:
    """Compares the probes, which have a result only in a run where the server failed one."""
    before.cases[label].pop(PROBE_CASE, None)
    if new:
        probes = map(Reply, before.run.probes(label))
        failed_before = any(classify_failure(probe) is FailureCause.SERVER for probe in probes)
        change = Change.UNCHANGED if failed_before else Change.NEW
        findings = new.stored_findings().values()
        target.findings += (FindingChange(change, PROBE_CASE, finding) for finding in findings)


def _chosen(
    target: TargetComparison, before: dict[str, CaseRun], left_out: list[str]
) -> dict[str, CaseRun]:
    """Returns the baseline's cases, without those that the new run's options left out."""
    chosen = {case: before[case] for case in before.keys() - set(left_out)}
    if len(chosen) < len(before):
        target.notes.append(
            f"A selection: {len(chosen):,} of the baseline's {len(before):,} cases are compared."
        )
    return chosen


def _compare_cases(
    target: TargetComparison, before: dict[str, CaseRun], after: dict[str, CaseRun]
) -> None:
    target.missing_cases = sorted(before.keys() - after.keys())
    target.model_score = model_score_change(before, after)
    target.new_cases = sorted(after.keys() - before.keys())
    baseline_errors, undecided = [], []
    for case, new in sorted(after.items()):
        old = before.get(case)
        changes = list(finding_changes(old, new))
        if new.result.outcome == Outcome.ERROR:
            target.missing_cases.append(case)
        if old and old.result.outcome == Outcome.ERROR and any(map(target.is_regression, changes)):
            baseline_errors.append(case)
            changes = list(finding_changes(None, new))
        elif old and lost_support(old, new):
            target.lost_cases.append(new.result)
        elif old and old.result.exercised and new.result.outcome in NO_VERDICT:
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
    return {
        feature for result, _ in cases.values() if result.exercised for feature in result.features
    }


def _stage_pairs(
    target: TargetComparison, before: dict[str, StoredStage], after: dict[str, StoredStage]
) -> list[tuple[StoredStage, StoredStage]]:
    """Returns the stages whose timings can be compared, and reports the others in `target`."""
    pairs = []
    for name, old in before.items():
        new = after.get(name)
        if new and fails_more(old.row, new.row):
            target.failing_stages.append(
                f"Stage {name}: {_failures(new.row)} requests failed, against "
                f"{_failures(old.row)} in the baseline."
            )
        if new and not (reason := stage_mismatch(old, new)):
            pairs.append((old, new))
            if loss := cache_loss(old.row, new.row):
                target.failing_stages.append(f"Stage {name}: {loss}.")
        else:
            target.blockers.append(f"Stage {name}: {reason if new else 'the new run lacks it'}.")
    return pairs


def _failures(stage: StageRow) -> str:
    return f"{stage['failed']:,} of {stage['requests']:,}"


def _if_same_model(
    target: TargetComparison,
    old: TargetInfo,
    new: TargetInfo,
    pairs: list[tuple[StoredStage, StoredStage]],
) -> list[tuple[StoredStage, StoredStage]]:
    """Returns `pairs` only if the model is the same. Timings depend on it, and rules do not."""
    if old.model == new.model:
        return pairs
    remark = f"The model changed from {old.model} to {new.model}"
    if pairs:
        target.blockers.append(f"{remark}, so the timings cannot be compared.")
    else:
        target.notes.append(f"{remark}, and another model may provoke other faults.")
    return []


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
