"""How each provider has changed from run to run."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from llmconform.harness.store.stages import StageRow, load_of
from llmconform.reports.html.charts import Chart, Point, axis, drawable, series
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.wording import Ratio


class Entry(NamedTuple):
    """One provider in one run."""

    subject: ProviderReport
    started: str
    page: str


class History(NamedTuple):
    entries: list[Entry]  # oldest first
    charts: list[Chart]
    badges: dict[str, dict[str, str]]  # by provider, and then by file


def history_charts(subjects: Sequence[ProviderReport], entries: Sequence[Entry]) -> list[Chart]:
    def own(subject: ProviderReport) -> Iterator[Entry]:
        return (entry for entry in entries if entry.subject.name == subject.name)

    def of_share(title: str, share: Callable[[ProviderReport], Ratio]) -> Chart:
        def points(subject: ProviderReport) -> list[Point]:
            shares = [(entry, share(entry.subject)) for entry in own(subject)]
            return [_point(entry, value.percent) for entry, value in shares if value.whole]

        lines = [series(subject, points(subject)) for subject in subjects]
        return Chart(title, axis("Date", "date"), axis("Percent of cases", "percent"), lines)

    def of_stage(title: str, unit: str, figure: Callable[[StageRow], float | None]) -> Chart:
        def points(subject: ProviderReport, name: str) -> list[Point]:
            stages = [(entry, entry.subject.stages.get(name)) for entry in own(subject)]
            return [
                _point(entry, value, stage.row["valid"])
                for entry, stage in stages
                if stage and (value := figure(stage.row)) is not None
            ]

        heaviest = [(subject, _heaviest_stage(subject)) for subject in subjects if subject.stages]
        lines = [series(subject, points(subject, name), f", {name}") for subject, name in heaviest]
        return Chart(title, axis("Date", "date"), axis(unit), lines)

    return drawable(
        [
            of_share("Conformance", lambda subject: subject.conformance),
            of_share("Coverage", lambda subject: subject.coverage),
            of_stage(
                "Throughput", "Output tokens a second", lambda row: row["output_tokens_per_s"]
            ),
            of_stage("Time to first token", "Median, ms", lambda row: row["ttft_ms"]["p50"]),
        ]
    )


def _heaviest_stage(subject: ProviderReport) -> str:
    latest = next(source.stages for source in reversed(subject.sources) if source.stages)
    return max(latest, key=lambda name: load_of(latest[name].row))


def _point(entry: Entry, value: float, valid: bool = True) -> Point:
    invalid = not valid or entry.subject.summary.partial
    when = datetime.fromisoformat(entry.started).timestamp() * 1000
    return {"x": when, "y": value, "invalid": invalid, "note": "Invalid or partial" * invalid}
