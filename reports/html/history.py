"""How each provider has changed from run to run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from llmconform.harness.store.stages import StageRow, load_of
from llmconform.harness.wording import Ratio, plural
from llmconform.reports.html.charts import Chart, Point, axis, drawable, series
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import flaw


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

    def of_share(title: str, unit: str, share: Callable[[ProviderReport], Ratio]) -> Chart:
        lines = []
        for subject in subjects:
            points = defaultdict(list)
            for entry in own(subject):
                if (value := share(entry.subject)).whole:
                    points[_selection(entry.subject)].append(_point(entry, value.percent))
            lines += [
                series(subject, line, suffix, variant)
                for variant, (suffix, line) in enumerate(points.items())
            ]
        return Chart(title, axis("Date", "date"), axis(unit, "percent"), lines)

    def of_stage(title: str, unit: str, figure: Callable[[StageRow], float | None]) -> Chart:
        lines = []
        for subject in (subject for subject in subjects if subject.stages):
            name, points = _heaviest_stage(subject), defaultdict(list)
            for entry in own(subject):
                if (stage := entry.subject.stages.get(name)) and (
                    value := figure(stage.row)
                ) is not None:
                    points[_lengths(stage.row)].append(_point(entry, value, flaw(stage.row)))
            lines += [
                series(subject, line, f", {name}{lengths if len(points) > 1 else ''}", variant)
                for variant, (lengths, line) in enumerate(points.items())
            ]
        return Chart(title, axis("Date", "date"), axis(unit), lines)

    return drawable(
        [
            of_share("Conformance", "Percent of features", lambda subject: subject.conformance),
            of_share("Coverage", "Percent of cases", lambda subject: subject.coverage),
            of_stage(
                "Throughput", "Output tokens a second", lambda row: row["output_tokens_per_s"]
            ),
            of_stage("Time to first token", "Median, ms", lambda row: row["ttft_ms"]["p50"]),
        ]
    )


def _heaviest_stage(subject: ProviderReport) -> str:
    latest = next(source.stages for source in reversed(subject.sources) if source.stages)
    return str(max((stage.row for stage in latest.values()), key=load_of)["stage"])


def _selection(subject: ProviderReport) -> str:
    """A line joins only the checks that chose the same cases."""
    if not subject.is_selection:
        return ""
    settings = subject.sources[-1].run.manifest.settings
    return ", quick" if settings.get("quick") else f", {plural(len(subject.checks), 'case')}"


def _lengths(row: StageRow) -> str:
    return f", {row['asked_input_tokens'] or 'own'} tokens in and {row['asked_output_tokens']} out"


def _point(entry: Entry, value: float, caveat: str = "") -> Point:
    caveat = caveat or ("partial" if entry.subject.summary.partial else "")
    when = datetime.fromisoformat(entry.started).timestamp() * 1000
    return {"x": when, "y": value, "invalid": bool(caveat), "tag": caveat, "note": caveat}
