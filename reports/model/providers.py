"""Joins runs by label into the providers that a report is about, and words their verdicts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.config.client_profiles import Effect
from llmconform.harness.proxy.tally import OTHER_ROUTES, STALLED
from llmconform.harness.reply.failures import FailureCause
from llmconform.harness.results import BESIDE_OTHERS, CaseResult, Level, Outcome, ResultKind
from llmconform.harness.store.run import BREACH_TABLE, FIDELITY, BaselineResult, Run, TargetInfo
from llmconform.harness.store.stages import StoredStage, read_stages
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.clients import ClientStatus, ClientVerdict, provider_of
from llmconform.harness.verdict.criteria import model_score
from llmconform.harness.verdict.reasons import (
    BASELINE_REASONS,
    CASE_REASONS,
    CHAT_UNPROVEN,
    CLIENT_REASONS,
    Reason,
    ReasonKind,
    Verdict,
)
from llmconform.harness.verdict.summary import TargetSummary, merge_summaries, summarise
from llmconform.harness.wording import Ratio, capitalised, in_words, plural
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.exchange import Exchange, Throttle
from llmconform.providers.core.jsonvalues import Json
from llmconform.reports.model.escaping import quoted
from llmconform.reports.model.features import (
    WORKING,
    Cell,
    FeatureReport,
    Health,
    State,
    feature_reports,
)
from llmconform.reports.model.loads import stage_text
from llmconform.reports.model.public import PublicRun
from llmconform.reports.model.speed import SpeedSummary, speed_summaries

THROTTLES: dict[str, str] = {
    Throttle.RATE_LIMIT: "met a rate limit",
    Throttle.TOO_LARGE: "exceeded the account's tokens a minute",
    Throttle.OVERLOAD: "found the service overloaded",
    BESIDE_OTHERS: "failed only while other cases were running",
}

# The kinds of reason that have their own section on a page.
SHOWN_ELSEWHERE = CASE_REASONS | CLIENT_REASONS | BASELINE_REASONS | {ReasonKind.TARGETS_MISSED}
MOST_ERRORS = 3  # distinct ones that are quoted
UNANSWERED_CAUSES: dict[str, str] = {
    STALLED: "stalled until the application gave up",
    FailureCause.ABANDONED: "cancelled before any output",
    FailureCause.SERVER: "failed by the server",
    FailureCause.UNREACHABLE: "found no server",
    FailureCause.KEY: "had their key refused",
    FailureCause.CREDIT: "out of credit",
    FailureCause.CONTEXT_WINDOW: "too long for the context window",
    FailureCause.CONTENT_FILTER: "filtered",
    FailureCause.MODEL: "malformed by the model",
    **THROTTLES,
}
CLIENT_LABELS = {
    ClientStatus.BREAKS: State("Will not work", "bad"),
    ClientStatus.UNPROVEN: State("Not shown to work", "unknown"),
    ClientStatus.DEGRADED: State("Works, with losses", "warn"),
    ClientStatus.WORKS: State("Works", "good"),
}
EFFECTS = {Effect.BREAKS: "Stopped by", Effect.DEGRADES: "Harmed by"}


class ProviderRun(NamedTuple):
    """One provider's results in one run."""

    run: Run
    summary: TargetSummary
    stages: dict[str, StoredStage]
    breaches: Sequence[Json] = ()  # an application's requests that broke a rule


@dataclass(eq=False)
class ProviderReport:
    """One server's results in one API, from all its runs. The latest of each result counts."""

    index: int
    sources: list[ProviderRun]  # oldest first
    style: int  # its colour and shape in charts, which a site keeps from page to page
    has_siblings: bool = False  # whether its server is in the report with another API too

    @property
    def info(self) -> TargetInfo:
        return self.sources[-1].summary.info

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def base_name(self) -> str:
        """Returns the label without its API, which one provider's reports share."""
        return provider_of(self.info)

    @property
    def api(self) -> str:
        return DIALECTS[self.info.dialect].short_title

    @property
    def title(self) -> str:
        """Returns its server's label, with the API where that is needed to tell it from others."""
        return f"{self.base_name} ({self.api})" if self.has_siblings else self.base_name

    @property
    def models(self) -> list[str]:
        models = (source.summary.info.model for source in self.current)
        return list(dict.fromkeys(filter(None, models)))

    @property
    def deployments(self) -> list[str]:
        texts = (source.summary.info.deployment_text for source in self.current)
        return list(dict.fromkeys(filter(None, texts)))

    @cached_property
    def _counted(self) -> list[ProviderRun]:
        """Returns the runs that count. A rate search never mixes with a run of its workload."""
        return [
            source
            for place, source in enumerate(self.sources)
            if not any(_supersedes(later, source) for later in self.sources[place + 1 :])
        ]

    @property
    def speed(self) -> list[SpeedSummary]:
        summaries = []
        for source in self.current:
            rows = [one.row for name, one in source.stages.items() if self.stages[name] is one]
            summaries += speed_summaries(rows, source.run.manifest.settings.get("bench", {}))
        return summaries

    @property
    def baselines(self) -> list[BaselineResult]:
        return [source.summary.baseline for source in self.current if source.summary.baseline]

    @cached_property
    def stages(self) -> dict[str, StoredStage]:
        return {name: stage for source in self._counted for name, stage in source.stages.items()}

    @cached_property
    def summary(self) -> TargetSummary:
        latest = {result.case: result for _, result in self._results}
        results = [latest[case] for case in sorted(latest)]
        parts = [source.summary for source in self.current]
        stages = [stage.row for stage in self.stages.values()]
        return merge_summaries(parts, results, stages, self._exchange)

    @cached_property
    def current(self) -> list[ProviderRun]:
        """Returns the last run, and the earlier ones that are not wholly replaced."""
        kept = set(map(id, [self.sources[-1], *self.sources_by_case.values()]))
        return [source for source in self.sources if id(source) in kept]

    @cached_property
    def sources_by_case(self) -> dict[str, ProviderRun]:
        return {result.case: source for source, result in self._results}

    @cached_property
    def _results(self) -> list[tuple[ProviderRun, CaseResult]]:
        """Returns the results, oldest first. Probes count only in each command's last run."""
        last = {source.run.manifest.command: source for source in self._counted}
        return [
            (source, result)
            for source in self._counted
            for result in source.summary.results
            if result.kind is not ResultKind.PROBE or source is last[source.run.manifest.command]
        ]

    def _exchange(self, name: str) -> Exchange | None:
        return next(filter(None, (one.run.exchanges.get(name) for one in self.current)), None)

    @cached_property
    def checks(self) -> list[CaseResult]:
        """Returns the results of conformance cases, without those of stages or traffic."""
        return [
            result for result in self.summary.results if result.is_case and not result.is_unplayable
        ]

    @property
    def is_strict(self) -> bool:
        return any(source.run.strict for source in self.current)

    @cached_property
    def faults(self) -> list[Cause]:
        """Returns the findings that fail a run or stop a client, worst first and waived or not."""
        summary = self.summary
        return [
            cause
            for cause in summary.causes
            if cause.level.is_fault
            and (cause.level is Level.MUST or self.is_strict or summary.clients_stopped_by(cause))
        ]

    @property
    def warnings(self) -> list[Cause]:
        """Returns the server's other findings, which fail nothing."""
        causes = self.summary.causes
        return [one for one in causes if one.level.is_fault and one not in self.faults]

    @cached_property
    def _feature_reports(self) -> dict[str, FeatureReport]:
        return feature_reports(self.checks, self.faults, self.warnings)

    def blamed(self, fault: Cause) -> list[str]:
        """Returns the features that a fault or a warning counts against."""
        return [
            report.name
            for report in self._feature_reports.values()
            if any(blame.cause is fault for blame in (*report.faults, *report.warnings))
        ]

    @cached_property
    def features(self) -> dict[str, Cell]:
        """Returns the health of each feature. None works if the API was not shown to."""
        reports = self._feature_reports
        cells = {name: report.cell for name, report in reports.items()}
        for name, cell in cells.items() if self.summary.reasons_of(*CHAT_UNPROVEN) else ():
            if cell.health in WORKING:
                cells[name] = Cell(Health.NOT_SHOWN, reports[name].results)
        return cells

    @property
    def model_score(self) -> Ratio:
        return model_score(self.summary.results)

    @property
    def is_selection(self) -> bool:
        """Returns whether only some of the suites ran, as with --quick."""
        ran_all = any(source.run.manifest.settings.get("every_case") for source in self.sources)
        return bool(self.checks) and not ran_all

    @property
    def has_puppet(self) -> bool:
        return "puppet" in self.info.deployment

    @property
    def is_gateway(self) -> bool:
        """Returns whether the scripted provider stood behind it."""
        return any(source.run.manifest.settings.get("upstream") for source in self.current)

    @property
    def verdict_label(self) -> State:
        """Returns the verdict in a few words."""
        summary = self.summary
        if summary.reasons_of(ReasonKind.REGRESSED):
            return State("Regressed", "bad")
        if summary.verdict is Verdict.FAILED:
            return State("Fails", "bad")
        if summary.verdict is Verdict.INCOMPLETE:
            return State("Incomplete", "unknown")
        if summary.cases[Outcome.WAIVED]:
            return State("Passes with waivers", "warn")
        if not self.checks:
            return State(
                f"No fault {'in its traffic' if summary.traffic else 'under load'}", "quiet"
            )
        return State("Passes the cases that ran" if self.is_selection else "Passes", "good")

    @property
    def problems(self) -> list[str]:
        """Returns sentences on whatever else keeps it from passing, or limits what was seen."""
        summary = self.summary
        reasons = (one for one in summary.reasons if one.kind not in SHOWN_ELSEWHERE)
        problems = list(dict.fromkeys(_reason_text(reason, self.stages) for reason in reasons))
        errors = Counter(reason.quote for reason in summary.reasons_of(ReasonKind.CASE_ERROR))
        for quote, count in errors.most_common(MOST_ERRORS):
            cause = f": {quoted(quote)}" if quote else "."
            problems.append(f"{plural(count, 'case')} ended in an error{cause}")
        if len(self.models) > 1:
            problems.append("Runs of different models are joined under this label.")
        problems += throttling_notes(summary)
        return problems + [traffic_note(result) for result in summary.results if result.unanswered]


def _reason_text(reason: Reason, stages: Mapping[str, StoredStage]) -> str:
    """Returns a reason's sentence, with its stage in words and any quotation in backticks."""
    if reason.kind is ReasonKind.NOTHING_JUDGED and reason.subject == "request":
        return "No request came from an application, so nothing was judged."
    if reason.kind is ReasonKind.FEW_USABLE:  # its counts stand with the benchmark's figures
        return "Too few of its replies were usable for it to pass."
    quote, case, stage = (
        text and quoted(text) for text in (reason.quote, reason.case, reason.stage)
    )
    names = {id: f"the stage of {stage_text(one.row)}" for id, one in stages.items()}
    stage, subject = names.get(reason.stage, stage), reason.subject
    if reason.kind is ReasonKind.WORSE_UNDER_LOAD:  # its subject ends with the lighter stage
        counts, _, lighter = subject.rpartition(" ")
        subject = f"{counts} {names.get(lighter, lighter)}"
    worded = replace(reason, quote=quote, case=case, stage=stage, subject=subject)
    return capitalised(worded.sentence)


def _supersedes(later: ProviderRun, earlier: ProviderRun) -> bool:
    def workloads(source: ProviderRun) -> set[str]:
        return {stage.row["workload"] for stage in source.stages.values()}

    is_search = later.run.is_rate_search or earlier.run.is_rate_search
    return is_search and not workloads(later).isdisjoint(workloads(earlier))


def traffic_note(result: CaseResult) -> str:
    """Returns how many of an application's requests took a route, and what became of them."""
    judged = "passed on, and not judged" if result.case == OTHER_ROUTES else "judged"
    text = f"{quoted(result.case)}: {plural(result.requests, 'request')} {judged}"
    if not result.unanswered:
        return f"{text}."
    causes = ", ".join(
        f"{count:,} {UNANSWERED_CAUSES.get(cause, cause)}"
        for cause, count in result.unanswered.items()
    )
    example = f", as with {quoted(result.reason)}" if result.reason else "."
    return f"{text}; {sum(result.unanswered.values()):,} got no answer ({causes}){example}"


def throttling_notes(target: TargetSummary) -> list[str]:
    counts = [
        f"{plural(count, 'request')} {THROTTLES.get(kind, kind)}"
        for kind, count in target.throttled.items()
    ]
    note = f"{in_words(sorted(counts))}. That does not count as a fault."
    if Throttle.RATE_LIMIT in target.throttled:
        note += " To stay within a rate limit, add `--provider-option requests_per_minute=N`."
    return [note] if counts else []


def read_sources(runs: Sequence[Run]) -> list[ProviderRun]:
    """Returns each provider's part of each run. Fidelity runs are reported apart."""
    sources = []
    for run in runs:
        if run.manifest.command == FIDELITY:
            continue
        stages = read_stages(run)
        parts = run.summaries() if isinstance(run, PublicRun) else summarise(run).targets
        breaches = list(run.rows(BREACH_TABLE))
        for part in parts:
            own = [row for row in breaches if row["target"] == part.info.name]
            sources.append(ProviderRun(run, part, stages[part.info.name], own))
    return sources


def join_by_label(
    sources: Sequence[ProviderRun], styles: Mapping[str, int] | None = None
) -> list[ProviderReport]:
    """Returns a report for each label, in the order in which the labels first appear."""
    reports = []
    for index, label in enumerate(dict.fromkeys(source.summary.info.name for source in sources)):
        own = [source for source in sources if source.summary.info.name == label]
        own.sort(key=lambda source: source.run.manifest.started)
        reports.append(ProviderReport(index, own, styles[label] if styles else index))
    apis = Counter(report.base_name for report in reports)
    for report in reports:
        report.has_siblings = apis[report.base_name] > 1
    return reports


def client_basis(client: ClientVerdict) -> str:
    """Returns what a client's verdict is about, and how far it can be trusted."""
    trust = "checked" if client.checked else "never checked"
    api = DIALECTS[client.api].short_title
    return (
        f"{api}; our profile of version {client.profile.version}, {trust} against the real client"
    )
