"""Joins runs by label into the providers that a report is about, and words their verdicts."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.fidelity.store import FIDELITY
from llmconform.harness.proof import shortfalls
from llmconform.harness.results import CaseResult, Level, Outcome
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.store.stages import StoredStage, read_stages
from llmconform.harness.store.summary import TargetSummary, Verdict, broken_rules, summarise
from llmconform.providers.exchange import Exchange, Throttle
from llmconform.reports.wording import Ratio, plural

THROTTLES: dict[str, str] = {
    Throttle.RATE_LIMIT: "by a rate limit",
    Throttle.TOO_LARGE: "as over the account's tokens a minute",
    Throttle.OVERLOAD: "for overload",
}


class State(NamedTuple):
    """A word, and the tone that gives it a sign and a colour."""

    word: str
    tone: str  # good, warn, bad, note, unknown or quiet


class ProviderRun(NamedTuple):
    """What one run has on one provider."""

    run: Run
    summary: TargetSummary
    stages: dict[str, StoredStage]


@dataclass
class ProviderReport:
    """Where two runs hold the same case or stage, the later one counts."""

    index: int
    sources: list[ProviderRun]  # oldest first

    @property
    def info(self) -> TargetInfo:
        return self.sources[-1].summary.info

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def models(self) -> list[str]:
        models = (source.summary.info.model for source in self.current)
        return list(dict.fromkeys(filter(None, models)))

    @cached_property
    def stages(self) -> dict[str, StoredStage]:
        return {name: stage for source in self.sources for name, stage in source.stages.items()}

    @cached_property
    def summary(self) -> TargetSummary:
        latest = {r.case: r for source in self.sources for r in source.summary.results}
        results = [latest[case] for case in sorted(latest)]
        parts = [source.summary for source in self.current]
        return TargetSummary(
            self.info,
            results=results,
            broken=broken_rules(results, self._exchange),
            stages=[stage.row for stage in self.stages.values()],
            missing_features=sorted({name for part in parts for name in part.missing_features}),
            stale_waivers=[waiver for part in parts for waiver in part.stale_waivers],
            partial=any(part.partial for part in parts),
            greetings=[answer for part in parts for answer in part.greetings],
        )

    @cached_property
    def current(self) -> list[ProviderRun]:
        """The last run, and the earlier ones that later runs have not wholly replaced."""
        kept = set(map(id, [self.sources[-1], *self._sources_by_case.values()]))
        return [source for source in self.sources if id(source) in kept]

    def source_of(self, case: str) -> ProviderRun:
        return self._sources_by_case[case]

    @cached_property
    def _sources_by_case(self) -> dict[str, ProviderRun]:
        return {r.case: source for source in self.sources for r in source.summary.results}

    def _exchange(self, name: str) -> Exchange | None:
        return ChainMap(*(source.run.exchanges for source in self.current)).get(name)

    @cached_property
    def checks(self) -> list[CaseResult]:
        """The conformance cases, without those that stand for a benchmark's stages."""
        return [result for result in self.summary.results if result.stage is None]

    @property
    def conformance(self) -> Ratio:
        """Of the cases that reached a verdict, those that passed. A mute server has none."""
        if self.checks and shortfalls(self.checks, self.summary.greetings):
            return Ratio(0, 0)
        passed = sum(result.outcome in (Outcome.PASS, Outcome.WARN) for result in self.checks)
        return Ratio(passed, self.coverage.part)

    @property
    def coverage(self) -> Ratio:
        """Of the cases run, those that reached a verdict."""
        return Ratio(sum(result.exercised for result in self.checks), len(self.checks))

    @property
    def model_score(self) -> Ratio:
        return Ratio(*self.summary.model_score)

    @property
    def is_selection(self) -> bool:
        """Whether only some of the suites ran, as with --quick."""
        ran_all = any(source.run.manifest.settings.get("every_case") for source in self.sources)
        return bool(self.checks) and not ran_all

    def broken_count(self, level: Level) -> int:
        return sum(broken.level == level for broken in self.summary.broken)

    @property
    def standing(self) -> State:
        cases, verdict = self.summary.cases, self.summary.verdict
        if cases[Outcome.FAIL]:
            return State("Does not conform", "bad")
        if verdict != Verdict.PASSED:
            return (
                State("Fails", "bad")
                if verdict == Verdict.FAILED
                else State("Incomplete", "unknown")
            )
        if cases[Outcome.WAIVED]:
            return State("Passes with waivers", "warn")
        if not self.checks:
            return State("Benchmark only", "quiet")
        return State("Passes a selection" if self.is_selection else "Conforms", "good")

    @property
    def grounds(self) -> str:
        """The verdict's reasons, in a few words."""
        counts = {level: self.broken_count(level) for level in (Level.MUST, Level.SHOULD)}
        broken = [f"{count} {level.upper()}" for level, count in counts.items() if count]
        noun = "rule" if sum(counts.values()) == 1 else "rules"
        text = f"{' and '.join(broken)} {noun} broken" if broken else "no rule broken"
        if self.summary.missed_targets:
            text += "; latency targets missed"
        if self.summary.shortfalls:
            text += "; not shown to work"
        errors = self.summary.cases[Outcome.ERROR]
        return f"{text}; {plural(errors, 'error')}" if errors else text

    @property
    def problems(self) -> list[str]:
        problems = run_problems(self.summary)
        if len(self.models) > 1:
            problems.append("Runs of different models are joined under this label.")
        return problems + throttling_notes(self.summary)


def run_problems(target: TargetSummary) -> list[str]:
    """What keeps a target from passing, other than its cases."""
    problems = [f"The required feature {name} is missing." for name in target.missing_features]
    problems += [f"The waiver of {waiver.rule} is stale." for waiver in target.stale_waivers]
    if target.partial:
        problems.append("The run is partial: it stopped before its end.")
    return problems + target.missed_targets + target.shortfalls


def throttling_notes(target: TargetSummary) -> list[str]:
    counts = [f"{count} {THROTTLES.get(kind, kind)}" for kind, count in target.throttled.items()]
    if not counts:
        return []
    return [f"Requests turned away, which breaks no rule: {', '.join(sorted(counts))}."]


def read_sources(runs: Sequence[Run]) -> list[ProviderRun]:
    """Of checks and benchmarks. Fidelity runs are reported apart."""
    sources = []
    for run in runs:
        if run.manifest.command == FIDELITY:
            continue
        stages = read_stages(run)
        sources += [
            ProviderRun(run, part, stages[part.info.name]) for part in summarise(run).targets
        ]
    return sources


def join(sources: Sequence[ProviderRun]) -> list[ProviderReport]:
    """Providers keep the order given, and so do runs that began in the same second."""
    by_label: dict[str, list[ProviderRun]] = {}
    for source in sources:
        by_label.setdefault(source.summary.info.name, []).append(source)
    return [
        ProviderReport(index, sorted(own, key=lambda source: source.run.manifest.started))
        for index, own in enumerate(by_label.values())
    ]
