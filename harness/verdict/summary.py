"""Sums up what a run holds on each provider: its broken rules, and the reasons for its verdict."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from llmconform.harness.config.client_profiles import Effect, load_profile
from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Outcome, ResultKind
from llmconform.harness.store.run import SERVE, BaselineResult, Run, TargetInfo, worst_baseline
from llmconform.harness.store.stages import StageRow, stage_rows
from llmconform.harness.verdict import criteria
from llmconform.harness.verdict.broken import BrokenRule, FindExchange, broken_rules
from llmconform.harness.verdict.causes import Cause, find_causes
from llmconform.harness.verdict.clients import ClientStatus, ClientVerdict, client_verdicts
from llmconform.harness.verdict.faults import CaseRun, is_stale
from llmconform.harness.verdict.reasons import (
    CLIENT_REASONS,
    UNPROVEN,
    Reason,
    ReasonKind,
    Verdict,
    exit_status,
    verdict_of,
)
from llmconform.harness.verdict.reliability import unreliable_stages
from llmconform.harness.waivers import Waiver
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.fields import Feature
from llmconform.providers.replay import NEWER_THAN_RECORDING


@dataclass(frozen=True)
class TargetSummary:
    """The results of one provider in one API, and the reasons for its verdict."""

    info: TargetInfo
    results: list[CaseResult]
    broken: list[BrokenRule]  # worst first
    stages: list[StageRow]
    baseline: BaselineResult | None
    clients: list[ClientVerdict]  # those that were asked about
    required: list[str]  # features
    reasons: list[Reason]  # all that keeps it from passing
    explain: Callable[[], list[Cause]] = field(compare=False, repr=False)  # it reads the replies

    @cached_property
    def causes(self) -> list[Cause]:
        """Returns the broken rules as reports show them: by cause, and worst first.

        Whatever stops a client comes first, since the user asked about that client.
        """
        return sorted(self.explain(), key=lambda cause: not self.clients_stopped_by(cause))

    def clients_stopped_by(self, cause: Cause) -> list[str]:
        """Returns the titles of the clients that will not work because of a finding."""
        rules = {(one.key, case) for one in cause.rules for case in one.cases}
        return [
            client.profile.title
            for client in self.clients
            if any(
                ((issue.finding.rule, issue.finding.puppet_fault), issue.case) in rules
                for issue in client.issues
                if issue.effect is Effect.BREAKS
            )
        ]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.reasons)

    def reasons_of(self, *kinds: ReasonKind) -> list[Reason]:
        return [reason for reason in self.reasons if reason.kind in kinds]

    @property
    def partial(self) -> bool:
        return bool(self.reasons_of(ReasonKind.PARTIAL))

    @property
    def cases(self) -> dict[Outcome, int]:
        counts = Counter(result.outcome for result in self.results)
        return {outcome: counts[outcome] for outcome in Outcome}

    @property
    def traffic(self) -> int:
        """Returns how many of an application's requests were passed on."""
        return sum(result.requests for result in self.results)

    @property
    def throttled(self) -> Counter[str]:
        """Returns how often the account's limits, or overload, turned a case's request away."""
        return sum((Counter(result.throttled) for result in self.results), Counter())


@dataclass(frozen=True)
class Summary:
    targets: list[TargetSummary]

    @property
    def exit_status(self) -> int:
        return exit_status(target.verdict for target in self.targets)


def summarise(run: Run) -> Summary:
    """Returns the summary of a check, a benchmark or a run of `serve`."""
    settings, results, stages = run.manifest.settings, run.results(), stage_rows(run)
    every_case_ran = bool(settings.get("every_case")) and not run.partial
    infos, baselines = run.manifest.targets, run.baselines()
    # Against a baseline only a change for the worse fails, and the comparison names such waivers.
    waivers, cases = [] if baselines else run.waivers, list(map(CaseRun.as_stored, results))
    waivers = [one for one in waivers if "puppet" in settings or not one.needs_puppet]
    stale = [one for one in waivers if is_stale(one, infos, cases, whole=every_case_ran)]
    profiles = [load_profile(name) for name in settings.get("clients", [])]
    targets = []
    for info in infos:
        own = [result for result in results if result.target == info.name]
        target = TargetSummary(
            info,
            results=own,
            broken=broken_rules(own, lambda id: run.exchanges.get(id)),
            stages=[stage for stage in stages if stage["target"] == info.name],
            baseline=baselines.get(info.name),
            clients=client_verdicts(profiles, info, infos, own, partial=run.partial),
            required=[] if run.partial else _required(run, info, results),
            reasons=[],
            explain=partial(_causes, run, info.name, own),
        )
        own_stale = [waiver for waiver in stale if waiver.applies_to(info.name, info.dialect)]
        down = criteria.went_down(info, run.manifest, results)
        targets.append(replace(target, reasons=_reasons(run, target, own_stale) + down))
    return Summary(targets)


def _causes(run: Run, target: str, results: list[CaseResult]) -> list[Cause]:
    def stored() -> Iterator[str]:
        yield from run.exchanges.ids_by_target[target]

    return find_causes(results, lambda id: run.exchanges.get(id), stored())


def _required(run: Run, info: TargetInfo, results: Sequence[CaseResult]) -> list[str]:
    """Returns the required features, without those that only another API's cases cover."""
    others = {other.name for other in run.manifest.targets if other.dialect != info.dialect}
    foreign = {name for one in results if one.target in others for name in one.features}
    foreign -= {name for one in results if one.target == info.name for name in one.features}
    return [name for name in run.manifest.settings.get("require", []) if name not in foreign]


def _reasons(run: Run, target: TargetSummary, stale: Iterable[Waiver]) -> list[Reason]:
    results = target.results
    probes = [reply for reply in map(Reply, run.probes(target.info.name)) if reply.served]
    reasons = [reason for result in results for reason in _result_reasons(result)]
    if any(result.exercised and result.kind is not ResultKind.PROBE for result in results):
        if "puppet" not in run.manifest.settings:  # whose every answer is known
            unmet = criteria.unmet_chat_criteria(results, criteria.answers_in(probes))
            api = DIALECTS[target.info.dialect].short_title
            reasons += (replace(reason, api=api) for reason in unmet)
        elif not target.baseline:  # with one, only a case that became inconclusive counts
            reasons += criteria.unmet_puppet_criteria(results)
    elif not (run.partial or any(reason.kind in UNPROVEN for reason in reasons)):
        subject = "request" if run.manifest.command == SERVE else "case"
        reasons.append(Reason(ReasonKind.NOTHING_JUDGED, subject))
    missing = [feature for feature in target.required if _is_missing(feature, results)]
    reasons += (Reason(ReasonKind.FEATURE_MISSING, feature) for feature in missing)
    for waiver in stale:
        gone = f"its fault ({waiver.fault}) is gone" if waiver.fault else "the rule held"
        reasons.append(Reason(ReasonKind.WAIVER_STALE, waiver.rule, quote=gone))
    if run.partial:
        reasons.append(Reason(ReasonKind.PARTIAL))
    else:
        reasons += criteria.missed_latency_targets(target.stages)
        # Against a baseline, only a fall in the share counts.
        reasons += [] if target.baseline else unreliable_stages(target.stages)
    if target.baseline and target.baseline.status:
        regressed = target.baseline.status == 1
        reasons.append(Reason(ReasonKind.REGRESSED if regressed else ReasonKind.NOT_COMPARABLE))
    for client in target.clients:
        if client.fails_run:
            reasons.append(Reason(ReasonKind.CLIENT_BREAKS, client.profile.title))
        elif client.status is ClientStatus.UNPROVEN:
            reasons.append(Reason(ReasonKind.CLIENT_UNPROVEN, client.profile.title))
    return reasons


def _result_reasons(result: CaseResult) -> Iterator[Reason]:
    case, quote = result.case, result.reason
    match result.kind, result.outcome:
        case _, Outcome.FAIL:
            yield Reason(ReasonKind.RULE_BROKEN, case=case)
        case ResultKind.STAGE, Outcome.INCONCLUSIVE | Outcome.ERROR:
            stage, quote = result.stage or "", quote.rstrip(".")
            yield Reason(ReasonKind.STAGE_UNANSWERED, case=case, stage=stage, quote=quote)
        case ResultKind.TRAFFIC, Outcome.ERROR:
            part, whole = sum(result.unanswered.values()), result.requests
            yield Reason(ReasonKind.TRAFFIC_UNANSWERED, case=case, part=part, whole=whole)
        case _, Outcome.ERROR:
            yield Reason(ReasonKind.CASE_ERROR, case=case, quote=quote)


def _is_missing(feature: str, results: list[CaseResult]) -> bool:
    """Returns whether a feature was not seen to work. An error leaves that question open."""
    undecided = any(one.outcome == Outcome.ERROR and feature in one.features for one in results)
    unforced = (one for one in results if one.case in criteria.UNFORCED_CASES)
    if feature == Feature.TOOLS:  # as does a replay of a release that took a forced call for proof
        undecided |= any(NEWER_THAN_RECORDING.message in one.reason for one in unforced)
    return not (undecided or criteria.feature_works(feature, results))


def merge_summaries(
    parts: Sequence[TargetSummary],
    results: list[CaseResult],
    stages: list[StageRow],
    find_exchange: FindExchange,
) -> TargetSummary:
    """Returns one summary of a provider's runs, oldest first, of which `results` still count.

    A run's reason stands unless a later run tried the same case, client or required feature.
    """
    kept = set(map(id, results))
    reasons: list[Reason] = []
    for part in parts:
        clients = [client.profile.title for client in part.clients]
        replaced = {result.case for result in part.results if id(result) not in kept}
        reasons = [
            reason
            for reason in reasons
            if not (reason.kind in CLIENT_REASONS and reason.subject in clients)
            and not (reason.kind is ReasonKind.FEATURE_MISSING and reason.subject in part.required)
        ]
        reasons += (reason for reason in part.reasons if reason.case not in replaced)
    baselines = [part.baseline for part in parts if part.baseline]
    return TargetSummary(
        parts[-1].info,
        results=results,
        broken=broken_rules(results, find_exchange),
        stages=stages,
        baseline=worst_baseline(baselines) if baselines else None,
        clients=list({c.profile.name: c for part in parts for c in part.clients}.values()),
        required=sorted({feature for part in parts for feature in part.required}),
        reasons=list(dict.fromkeys(reasons)),
        explain=lambda: find_causes(results, find_exchange) if parts[1:] else parts[0].causes,
    )
