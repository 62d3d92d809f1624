"""Charts of a benchmark by user, by length, by turn and over time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llmconform.harness.store.stages import StageRow, load_of
from llmconform.reports.html.charts import Chart, Point, axis, drawable, series, stage_marks
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import flaw

SHARES = ("cached_share", "ideal_cached_share", "cache_usage")
OVER_TIME = {  # each figure's title and unit
    "output_tokens_per_s": ("Throughput", "Output tokens a second"),
    "in_flight": ("In flight", "Requests"),
    "ttft_p50_ms": ("Time to first token", "Median, ms"),
    "ttft_p99_ms": ("Slowest first tokens", "p99, ms"),
    "tpot_p50_ms": ("Time per output token", "Median, ms"),
    "latency_p50_ms": ("Whole latency", "Median, ms"),
    "cached_share": ("Cached", "Percent of input tokens"),
    "failed": ("Failures", "Requests"),
}
FROM_SERVER = {
    "running": ("running", "Requests"),
    "waiting": ("waiting", "Requests"),
    "cache_usage": ("cache in use", "Percent"),
    "cache_hits_per_s": ("cache hits", "Tokens a second"),
    "preemptions_per_s": ("preemptions", "A second"),
}

Stages = list[tuple[ProviderReport, StageRow]]


def traffic_charts(subjects: Sequence[ProviderReport]) -> dict[str, list[Chart]]:
    """By heading, and only those that the runs have figures for."""
    stages = [(subject, row) for subject in subjects for row in subject.summary.stages]
    groups = {"Across stages": drawable([_per_user(stages), _ladder(stages)])}
    for name in dict.fromkeys(row["stage"] for _, row in stages):
        alike = [(subject, row) for subject, row in stages if row["stage"] == name]
        groups[f"{name} by turn"] = drawable(_by_turn(alike))
        groups[f"{name} over time"] = drawable(_over_time(alike))
    return {heading: charts for heading, charts in groups.items() if charts}


def _per_user(stages: Stages) -> Chart:
    points = [
        (
            subject,
            f"{row['workload']}, {row['mode']}",
            _point(row, 1000 / tpot, row["output_tokens_per_s"]),
        )
        for subject, row in sorted(stages, key=lambda pair: load_of(pair[1]))
        if (tpot := row["tpot_ms"]["p50"])
    ]
    per_user = axis("Tokens a second for each user, median")
    return Chart("Each user against all", per_user, axis("Output tokens a second"), _lines(points))


def _ladder(stages: Stages) -> Chart:
    points = [
        (
            subject,
            f"{row['shape']['kind']}, {row['mode']} {load_of(row):g}",
            _point(row, tokens, ttft),
        )
        for subject, row in sorted(stages, key=lambda pair: pair[1]["input_tokens"] or 0)
        if row["shape"] and (tokens := row["input_tokens"]) and (ttft := row["ttft_ms"]["p50"])
    ]
    title = "Time to first token by length"
    return Chart(title, axis("Input tokens"), axis("Median, ms"), _lines(points))


def _point(row: StageRow, x: float, y: float) -> Point:
    return {"x": round(x, 3), "y": y, **stage_marks(row)}


def _lines(points: list[tuple[ProviderReport, str, Point]]) -> list[dict[str, Any]]:
    """A line for each provider and name that has more than one point."""
    grouped: defaultdict[tuple[int, str], list[Point]] = defaultdict(list)
    for subject, name, point in points:
        grouped[subject.index, name].append(point)
    subjects = {subject.index: subject for subject, _, _ in points}
    long = {key: line for key, line in grouped.items() if len(line) > 1}
    names = list(dict.fromkeys(name for _, name in long))
    return [
        series(subjects[index], line, "" if len(names) == 1 else f" ({name})", names.index(name))
        for (index, name), line in long.items()
    ]


def _by_turn(stages: Stages) -> Iterator[Chart]:
    def lines(column: str, suffix: str = "", **more: Any) -> list[dict[str, Any]]:
        return [
            _line(subject, row, _points(row["turns"], "turn", column), suffix, **more)
            for subject, row in stages
        ]

    yield Chart("Time to first token", axis("Turn"), axis("Median, ms"), lines("ttft_ms"))
    ideal = lines("ideal_cached_share", " (ideal)", variant=1)
    shares = axis("Percent of input tokens", "percent")
    yield Chart("Cached", axis("Turn"), shares, [*lines("cached_share"), *ideal])


def _over_time(stages: Stages) -> Iterator[Chart]:
    slices = [[{**each["server"], **each} for each in row["slices"]] for _, row in stages]
    columns = dict(OVER_TIME)
    for name in (name for _, row in stages for each in row["slices"] for name in each["server"]):
        title, unit = FROM_SERVER.get(name, (name, "Value"))
        columns.setdefault(name, (f"The server's own: {title}", unit))
    for column, (title, unit) in columns.items():
        lines = [
            _line(subject, row, _points(own, "start_s", column))
            for (subject, row), own in zip(stages, slices, strict=True)
        ]
        if column != "failed" or any(row["failed"] for _, row in stages):
            y = axis(unit, "percent" if column in SHARES else "number")
            yield Chart(title, axis("Seconds into the stage"), y, lines)


def _line(
    subject: ProviderReport, row: StageRow, points: list[Point], suffix: str = "", **more: Any
) -> dict[str, Any]:
    return series(subject, points, f"{suffix} ({flaw(row)})" if flaw(row) else suffix, **more)


def _points(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> list[Point]:
    factor = 100 if y in SHARES else 1
    return [{"x": row[x], "y": round(row[y] * factor, 3)} for row in rows if row.get(y) is not None]
