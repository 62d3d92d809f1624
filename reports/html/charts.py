"""Describes charts as data. templates/charts.js draws them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llmconform.harness.stats import Distribution
from llmconform.harness.store.stages import Duration, StageRow, load_of
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import flaw
from llmconform.reports.model.timings import CaseTimings

Point = dict[str, Any]  # x and y; maybe low and high (along x), invalid, a tag and a tooltip note
DURATIONS: dict[Duration, str] = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "latency_ms": "Whole latency",
}
PERCENTILES = (1, 2, 5, *range(10, 95, 5), 95, 98, 99)


class Chart(NamedTuple):
    title: str
    x: dict[str, str]
    y: dict[str, str]
    series: list[dict[str, Any]]


def axis(label: str, kind: str = "number") -> dict[str, str]:
    """`kind` may also be `percent`, `date`, or `duration`, which turns logarithmic when wide."""
    return {"label": label, "kind": kind}


def series(
    subject: ProviderReport, points: list[Point], suffix: str = "", variant: int = 0, **more: Any
) -> dict[str, Any]:
    """`variant` tells the lines of one provider apart."""
    look = {"style": subject.style, "variant": variant}
    return {"label": subject.name + suffix, **look, "points": points, **more}


def stage_marks(row: StageRow) -> Point:
    tag = f"{row['stage']} {flaw(row)}".strip()
    return {"invalid": bool(flaw(row)), "tag": tag, "note": f"Stage {tag}"}


def drawable(charts: Iterable[Chart]) -> list[Chart]:
    trimmed = (c._replace(series=[line for line in c.series if line["points"]]) for c in charts)
    return [chart for chart in trimmed if chart.series]


def load_charts(subjects: Sequence[ProviderReport]) -> list[Chart]:
    """Throughput against each kind of latency, with a point a stage."""
    return drawable(
        Chart(
            title,
            axis("Median, ms", "duration"),
            axis("Output tokens a second"),
            [line for subject in subjects for line in _sweeps(subject, column)],
        )
        for column, title in DURATIONS.items()
    )


def distribution_charts(
    subjects: Sequence[ProviderReport], timings: CaseTimings
) -> dict[str, list[Chart]]:
    """By load: each stage, and then the conformance cases."""

    def of_stage(name: str) -> list[Chart]:
        stages = {s.index: s.stages[name] for s in subjects if name in s.stages}
        flaws = {index: flaw(stage.row) for index, stage in stages.items()}
        return _distributions(
            subjects, lambda i, column: stages[i].values(column) if i in stages else [], flaws
        )

    names = dict.fromkeys(name for subject in subjects for name in subject.stages)
    groups = {f"Stage {name}": of_stage(name) for name in names}
    groups["Conformance cases"] = _distributions(
        subjects, lambda i, column: timings.requests.get(i, {}).get(column, []), {}
    )
    return {name: charts for name, charts in groups.items() if charts}


def _sweeps(subject: ProviderReport, column: Duration) -> list[dict[str, Any]]:
    """A line joins only the stages that differ in nothing but their load."""
    sweeps = defaultdict(list)
    for row in sorted(subject.summary.stages, key=load_of):
        if row[column]["p50"] is not None and row["output_tokens_per_s"] is not None:
            sweeps[f" ({row['workload']}, {row['mode']})"].append(_stage_point(row, column))
    return [
        series(subject, points, name if len(sweeps) > 1 else "", variant)
        for variant, (name, points) in enumerate(sweeps.items())
    ]


def _stage_point(row: StageRow, column: Duration) -> Point:
    low, high = row[column]["ci"]["p50"]
    return {
        "x": row[column]["p50"],
        "y": row["output_tokens_per_s"],
        "low": low,
        "high": high,
        **stage_marks(row),
    }


def _distributions(
    subjects: Sequence[ProviderReport],
    values: Callable[[int, str], list[float]],
    flaws: dict[int, str],
) -> list[Chart]:
    def line(subject: ProviderReport, column: str) -> dict[str, Any]:
        suffix = f" ({flaws[subject.index]})" if flaws.get(subject.index) else ""
        return series(subject, _curve(values(subject.index, column)), suffix, curve=True)

    return drawable(
        Chart(
            title,
            axis("Milliseconds", "duration"),
            axis("Percentile", "percent"),
            [line(subject, column) for subject in subjects],
        )
        for column, title in DURATIONS.items()
    )


def _curve(values: list[float]) -> list[Point]:
    """The percentiles by nearest rank, as in the tables, each with its 95% interval."""
    if not values:
        return []
    distribution, points = Distribution(values), []
    for percentile in PERCENTILES:
        value, low, high = distribution.estimate(percentile / 100)
        points.append({"x": value, "y": percentile, "low": low, "high": high})
    return points
