"""A run's verdict: the distinct broken rules of each target, and the exit status."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from llmconform.harness.config.clients.profile import load_profile
from llmconform.harness.reply import Reply
from llmconform.harness.results import Answer, CaseResult, Finding, Level, Outcome
from llmconform.harness.store.baseline import BaselineResult, baseline_results
from llmconform.harness.store.run import FORMAT, Run, TargetInfo, from_row
from llmconform.harness.store.stages import StageRow, stage_rows
from llmconform.harness.verdict.clients import ClientVerdict, Outlook, client_verdicts
from llmconform.harness.verdict.latency_targets import target_misses
from llmconform.harness.verdict.proof import answers_in, feature_works, shortfalls
from llmconform.harness.waivers import Waiver
from llmconform.providers.exchange import Exchange, Expect


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"  # nothing failed, but something was not judged or not shown to work


@dataclass(frozen=True)
class BrokenRule:
    rule: str
    level: Level
    count: int  # of findings
    cases: list[str]
    example: Finding  # with the smallest exchange, of the valid and finished ones if there are any
    example_case: str
    waived: bool  # in every case
    fields: list[str] = field(default_factory=list)  # that a gateway changed


@dataclass(frozen=True)
class TargetSummary:
    info: TargetInfo
    results: list[CaseResult]
    broken: list[BrokenRule]  # worst first
    stages: list[StageRow]
    missing_features: list[str]  # required, but never seen to work
    stale_waivers: list[Waiver]
    partial: bool
    greetings: list[Answer]  # from first contact
    baseline: BaselineResult | None
    clients: list[ClientVerdict] = field(default_factory=list)  # those that were asked about

    @property
    def cases(self) -> dict[Outcome, int]:
        counts = Counter(result.outcome for result in self.results)
        return {outcome: counts[outcome] for outcome in Outcome}

    @property
    def traffic(self) -> int:
        """How many of an application's requests were judged."""
        return sum(result.requests for result in self.results)

    @property
    def throttled(self) -> Counter[str]:
        """How often the account's limits, or overload, turned a case's request away."""
        return sum((Counter(result.throttled) for result in self.results), Counter())

    @property
    def model_score(self) -> tuple[int, int]:
        """Of the cases that test the model itself: how many it got right, and how many ran."""
        tested = [result for result in self.results if result.tests_model]
        slips = sum(any(f.level == Level.MODEL for f in result.findings) for result in tested)
        return len(tested) - slips, len(tested)

    @cached_property
    def shortfalls(self) -> list[str]:
        """What it was not shown to do."""
        if self.partial:
            return []
        return shortfalls(self.results, self.greetings) + target_misses(self.stages).doubtful

    @cached_property
    def missed_targets(self) -> list[str]:
        """The workloads of a benchmark that never met its `--slo`, in sentences."""
        return [] if self.partial else target_misses(self.stages).sure

    @property
    def verdict(self) -> Verdict:
        cases, gate = self.cases, self.baseline.status if self.baseline else 0
        if (
            cases[Outcome.FAIL]
            or self.missing_features
            or self.stale_waivers
            or self.missed_targets
            or gate == 1
            or any(client.fails_run for client in self.clients)
        ):
            return Verdict.FAILED
        unproven = any(client.outlook is Outlook.UNPROVEN for client in self.clients)
        complete = not (self.partial or unproven or self.shortfalls or cases[Outcome.ERROR] or gate)
        return Verdict.PASSED if complete else Verdict.INCOMPLETE


@dataclass(frozen=True)
class Summary:
    targets: list[TargetSummary]
    partial: bool

    @property
    def exit_status(self) -> int:
        return exit_status(target.verdict for target in self.targets)


def exit_status(verdicts: Iterable[Verdict]) -> int:
    distinct = set(verdicts)
    if Verdict.FAILED in distinct:
        return 1
    return 0 if distinct == {Verdict.PASSED} else 2


def summarise(run: Run) -> Summary:
    settings, results, stages = run.manifest.settings, run.results(), stage_rows(run)
    waivers = [from_row(Waiver, row) for row in settings.get("waivers", [])]
    every_case_ran = bool(settings.get("every_case")) and not run.partial
    stale = [
        waiver for waiver in waivers if waiver.is_stale(results, every_case_ran=every_case_ran)
    ]
    required = [] if run.partial else settings.get("require", [])
    profiles = [load_profile(name) for name in settings.get("clients", [])]
    targets, baselines = [], baseline_results(run)
    for info in run.manifest.targets:
        own = [result for result in results if result.target == info.name]
        # What another API's cases cover, and none of this one's, is no feature of this API.
        others = {other.name for other in run.manifest.targets if other.dialect != info.dialect}
        foreign = _features(r for r in results if r.target in others) - _features(own)
        owed = [feature for feature in required if feature not in foreign]
        targets.append(
            TargetSummary(
                info,
                results=own,
                broken=broken_rules(own, lambda id: run.exchanges.get(id)),
                stages=[stage for stage in stages if stage["target"] == info.name],
                missing_features=[feature for feature in owed if _is_missing(feature, own)],
                stale_waivers=[waiver for waiver in stale if waiver.applies_to(info.name)],
                partial=run.partial,
                baseline=baselines.get(info.name),
                clients=client_verdicts(
                    profiles, info, run.manifest.targets, own, partial=run.partial
                ),
                greetings=answers_in(r for r in map(Reply, run.probes(info.name)) if r.served),
            )
        )
    return Summary(targets, run.partial)


def summary_json(run: Run, targets: list[dict[str, Any]]) -> str:
    return json.dumps({"format": FORMAT, "partial": run.partial, "targets": targets}, indent=2)


def _features(results: Iterable[CaseResult]) -> set[str]:
    return {feature for result in results for feature in result.features}


def _is_missing(feature: str, results: list[CaseResult]) -> bool:
    """An error leaves the question open, and is reported as an error."""
    cases = [result for result in results if feature in result.features]
    undecided = any(result.outcome == Outcome.ERROR for result in cases)
    return not (undecided or feature_works(feature, cases))


def broken_rules(
    results: list[CaseResult], find_exchange: Callable[[str], Exchange | None]
) -> list[BrokenRule]:
    """Each broken rule once, worst first."""

    def weight(occurrence: tuple[str, Finding]) -> tuple[bool, bool, bool, float]:
        finding = occurrence[1]
        exchange = find_exchange(finding.exchange or "")
        size = len(exchange.request.encode()) + len(exchange.body) if exchange else float("inf")
        invalid = exchange is not None and exchange.expect is Expect.REFUSED
        unfinished = exchange is not None and exchange.failure is not None
        return finding.waived is not None, invalid, unfinished, size

    by_rule: defaultdict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for result in results:
        for finding in result.findings:
            by_rule[finding.rule].append((result.case, finding))
    broken = []
    for rule, found in by_rule.items():
        example_case, example = min(found, key=weight)
        count = sum(finding.count for _, finding in found)
        cases = sorted({case for case, _ in found})
        waived = example.waived is not None
        open_ones = [finding for _, finding in found if waived or finding.waived is None]
        fields = sorted({name for finding in open_ones for name in finding.fields})
        broken.append(
            BrokenRule(rule, example.level, count, cases, example, example_case, waived, fields)
        )
    return sorted(broken, key=lambda b: (list(Level).index(b.level), b.waived, -b.count, b.rule))


def target_json(target: TargetSummary) -> dict[str, Any]:
    return {
        "name": target.info.name,
        "model": target.info.model,
        "verdict": target.verdict,
        "cases": target.cases,
        "findings": [
            {
                "rule": broken.rule,
                "level": broken.level,
                "count": broken.count,
                "message": broken.example.message,
                "waived": broken.waived,
                **({"fields": broken.fields} if broken.fields else {}),
            }
            for broken in target.broken
        ],
        "clients": [client.as_json() for client in target.clients],
        "missing_features": target.missing_features,
        "throttled": target.throttled,
        "shortfalls": target.shortfalls,
        "missed_targets": target.missed_targets,
        "baseline_status": target.baseline.status if target.baseline else None,
        "stale_waivers": [waiver.rule for waiver in target.stale_waivers],
        "stages": [{k: v for k, v in stage.items() if k != "target"} for stage in target.stages],
    }
