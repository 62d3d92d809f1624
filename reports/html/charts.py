"""Describes charts as data. templates/charts.js draws them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llmconform.harness.stats import Distribution
from llmconform.harness.store.stages import Duration, StageRow, load_of
from llmconform.harness.wording import capitalised
from llmconform.reports.model.loads import load_text, rounded, stage_text, workload_text
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import caveat
from llmconform.reports.model.timings import CaseTimings

# A point has x and y. It may have low and high along x, or bottom and top along y. It may also be
# invalid, and have a tag and a note for its tooltip.
Point = dict[str, Any]
Series = dict[str, Any]  # a line: its label, its look and its points
DURATIONS: dict[Duration, str] = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "latency_ms": "Time to a whole reply",
}
PERCENTILES = (1, 2, 5, *range(10, 95, 5), 95, 98, 99)
# The figures that are stored as shares, and drawn as percentages.
SHARES = ("cached_share", "ideal_cached_share", "cache_usage")
SLICE_FIGURES = {  # each figure's title and unit
    "output_tokens_per_s": ("Throughput", "Output tokens a second"),
    "in_flight": ("In flight", "Requests"),
    "ttft_p50_ms": ("Time to first token", "Median, ms"),
    "ttft_p99_ms": ("Slowest first tokens", "p99, ms"),
    "tpot_p50_ms": ("Time per output token", "Median, ms"),
    "latency_p50_ms": ("Time to a whole reply", "Median, ms"),
    "cached_share": ("Cached", "Percent of input tokens"),
    "failed": ("Failures", "Requests"),
}
SERVER_METRICS = {  # each metric's title and unit
    "running": ("running", "Requests"),
    "waiting": ("waiting", "Requests"),
    "cache_usage": ("cache in use", "Percent"),
    "cache_hits_per_s": ("cache hits", "Tokens a second"),
    "preemptions_per_s": ("preemptions", "A second"),
}

Stages = list[tuple[ProviderReport, StageRow]]


class Chart(NamedTuple):
    title: str
    x: dict[str, str]
    y: dict[str, str]
    series: list[Series]
    targets: Sequence[float] = ()  # latency targets, each drawn as a line across the x axis


def chart_table(charts: Sequence[Chart]) -> tuple[list[str], list[list[float | None]]]:
    """Returns the headings and rows of a table with the figures of charts that share an x axis."""
    lines = [(chart, line) for chart in charts for line in chart.series]
    has_names = len({line["label"] for _, line in lines}) > 1
    heads = [
        f"{chart.title}: {chart.y['label'].lower()}" + f" ({line['label']})" * has_names
        for chart, line in lines
    ]
    columns = [{point["x"]: point["y"] for point in line["points"]} for _, line in lines]
    places = sorted({x for column in columns for x in column})
    return [charts[0].x["label"], *heads], [[x, *(own.get(x) for own in columns)] for x in places]


def axis(label: str, kind: str = "number") -> dict[str, str]:
    """Describes an axis: a `number`, `percent`, `share`, `date` or `duration`.

    A share is a percentage that starts near its lowest value. A wide duration is logarithmic.
    """
    return {"label": label, "kind": kind}


def series(
    provider: ProviderReport, points: list[Point], suffix: str = "", variant: int = 0, **more: Any
) -> Series:
    """Describes one line of a chart. `variant` tells the lines of one provider apart."""
    look = {"style": provider.style, "variant": variant}
    return {"label": provider.title + suffix, **look, "points": points, **more}


def _stage_point(row: StageRow, x: float | None, y: float) -> Point:
    tag = f"{row['concurrency']:,} at once" if row["concurrency"] else f"{rounded(load_of(row))}/s"
    tag, note = (", ".join(filter(None, [text, caveat(row)])) for text in (tag, stage_text(row)))
    return {"x": x, "y": y, "invalid": bool(caveat(row)), "tag": tag, "note": capitalised(note)}


def drawable(charts: Iterable[Chart]) -> list[Chart]:
    """Returns the charts without their empty lines, and without those left with none."""
    trimmed = (c._replace(series=[line for line in c.series if line["points"]]) for c in charts)
    return [chart for chart in trimmed if chart.series]


def load_charts(providers: Sequence[ProviderReport]) -> list[Chart]:
    """Returns charts of throughput against each kind of latency, with a point for each stage."""
    x, y = axis("Median, ms", "duration"), axis("Output tokens a second")
    limits = [speed.settings.get("slo", {}) for provider in providers for speed in provider.speed]
    charts = []
    for column, title in DURATIONS.items():
        lines = [line for provider in providers for line in _sweeps(provider, column)]
        targets = {slo[name] for slo in limits if (name := column.removesuffix("_ms")) in slo}
        charts.append(Chart(title, x, y, lines, sorted(targets)))
    return drawable(charts)


def _sweeps(provider: ProviderReport, column: Duration) -> Iterator[Series]:
    """Yields lines that each join the stages that differ in nothing but their load."""
    sweeps = defaultdict(list)
    for row in sorted(provider.summary.stages, key=load_of):
        if row[column]["p50"] is not None and row["output_tokens_per_s"] is not None:
            low, high = row[column]["ci"]["p50"]
            x, y = row[column]["p50"], row["output_tokens_per_s"]
            point = _stage_point(row, x, y) | {"low": low, "high": high}
            sweeps[f" ({_sweep_name(row)})"].append(point)
    for variant, (name, points) in enumerate(sweeps.items()):
        yield series(provider, points, name if len(sweeps) > 1 else "", variant)


def _sweep_name(row: StageRow) -> str:
    load = "by concurrency" if row["concurrency"] else f"at {row['mode']} rates"
    return workload_text(row["workload"]) + ("" if row["mode"] == "trace" else f", {load}")


def reliability_charts(providers: Sequence[ProviderReport]) -> list[Chart]:
    """Returns a chart of usable replies against load, for each workload and kind of load."""
    sweeps = defaultdict[tuple[str, bool], dict[ProviderReport, list[Point]]](dict)
    for provider in providers:
        for row in sorted(provider.summary.stages, key=load_of):
            if rate := row["reliability"]:
                y, bottom, top = (round(100 * one, 2) for one in (rate["share"], *rate["ci"]))
                note = f"{rate['usable']:,} of {rate['replies']:,}, {load_text(row)}"
                point = {"x": load_of(row), "y": y, "bottom": bottom, "top": top, "note": note}
                lines = sweeps[row["workload"], bool(row["concurrency"])]
                lines.setdefault(provider, []).append(point)
    return [
        Chart(
            f"Usable replies: {workload_text(workload)}",
            axis("Concurrent requests" if by_streams else "Requests started a second"),
            axis("Percent usable", "share"),
            [series(provider, points) for provider, points in lines.items()],
        )
        for (workload, by_streams), lines in sweeps.items()
        if any(points[1:] for points in lines.values())
    ]


def distribution_charts(
    providers: Sequence[ProviderReport], timings: CaseTimings
) -> dict[str, list[Chart]]:
    """Returns charts of latency percentiles for each stage, and for the conformance cases."""
    x, y = axis("Milliseconds", "duration"), axis("Percentile", "percent")
    rows = [row for provider in providers for speed in provider.speed for row in speed.rows]
    stages = (capitalised(stage_text(row)) for row in rows)
    groups: dict[str, list[Chart]] = {name: [] for name in [*stages, "Conformance cases"]}
    for column, title in DURATIONS.items():
        lines = defaultdict(list)
        for provider in providers:
            for stage in provider.stages.values():
                points, name = _curve(stage.values(column)), capitalised(stage_text(stage.row))
                lines[name].append(_line(provider, stage.row, points, curve=True))
            points = _curve(timings.requests.get(provider.index, {}).get(column, []))
            lines["Conformance cases"].append(series(provider, points, curve=True))
        for name, own in lines.items():
            groups[name] += drawable([Chart(title, x, y, own)])
    return {name: charts for name, charts in groups.items() if charts}


def _curve(values: list[float]) -> list[Point]:
    """Returns percentiles by nearest rank, as in the tables, each with its 95% interval."""
    if not values:
        return []
    distribution, points = Distribution(values), []
    for percentile in PERCENTILES:
        value, low, high = distribution.estimate(percentile / 100)
        points.append({"x": value, "y": percentile, "low": low, "high": high})
    return points


def sweep_charts(providers: Sequence[ProviderReport]) -> list[Chart]:
    """Returns the charts by user and by length, which have a point for each stage."""
    stages = [(provider, row) for provider in providers for row in provider.summary.stages]
    return drawable([_per_user(stages), _by_length(stages)])


def stage_charts(providers: Sequence[ProviderReport]) -> dict[str, dict[str, list[Chart]]]:
    """Returns the charts by turn and those over time, each under the load of its stage."""
    alike = defaultdict(list)
    for provider in providers:
        for row in (row for speed in provider.speed for row in speed.rows):
            alike[capitalised(stage_text(row))].append((provider, row))
    groups = {
        title: {load: own for load, stages in alike.items() if (own := drawable(draw(stages)))}
        for title, draw in {"By turn": _by_turn, "Over time": _over_time}.items()
    }
    return {title: own for title, own in groups.items() if own}


def _per_user(stages: Stages) -> Chart:
    points = []
    for provider, row in sorted(stages, key=lambda pair: load_of(pair[1])):
        if tpot := row["tpot_ms"]["p50"]:
            point = _stage_point(row, round(1000 / tpot, 3), row["output_tokens_per_s"])
            points.append((provider, _sweep_name(row), point))
    per_user = axis("Tokens a second for each user, median")
    return Chart(
        "Each user's speed, against the total",
        per_user,
        axis("Output tokens a second"),
        _lines(points),
    )


def _by_length(stages: Stages) -> Chart:
    points = []
    for provider, row in sorted(stages, key=lambda pair: pair[1]["input_tokens"] or 0):
        if row["shape"] and (tokens := row["input_tokens"]) and (ttft := row["ttft_ms"]["p50"]):
            name = f"{workload_text(row['shape']['kind'])}, {load_text(row)}"
            points.append((provider, name, _stage_point(row, round(tokens, 3), ttft)))
    title = "Time to first token by length"
    return Chart(title, axis("Input tokens"), axis("Median, ms"), _lines(points))


def _lines(points: list[tuple[ProviderReport, str, Point]]) -> list[Series]:
    """Returns a line for each provider and name that has more than one point."""
    grouped = defaultdict(list)
    for provider, name, point in points:
        grouped[provider, name].append(point)
    long = {key: line for key, line in grouped.items() if len(line) > 1}
    names = list(dict.fromkeys(name for _, name in long))
    return [
        series(provider, line, "" if len(names) == 1 else f" ({name})", names.index(name))
        for (provider, name), line in long.items()
    ]


def _by_turn(stages: Stages) -> Iterator[Chart]:
    def lines(column: str, suffix: str = "", **more: Any) -> list[Series]:
        return [
            _line(provider, row, _points(row["turns"], "turn", column), suffix, **more)
            for provider, row in stages
        ]

    yield Chart("Time to first token", axis("Turn"), axis("Median, ms"), lines("ttft_ms"))
    cached = lines("cached_share")
    ideal = lines("ideal_cached_share", ", if its cache were perfect", variant=1)
    # Alone, the ideal would be taken for what the provider reports.
    ideal = [line for line, own in zip(ideal, cached, strict=True) if own["points"]]
    shares = axis("Percent of input tokens", "percent")
    yield Chart("Cached", axis("Turn"), shares, [*cached, *ideal])


def _over_time(stages: Stages) -> Iterator[Chart]:
    slices = [[{**each["server"], **each} for each in row["slices"]] for _, row in stages]
    columns = dict(SLICE_FIGURES)
    for name in (name for _, row in stages for each in row["slices"] for name in each["server"]):
        title, unit = SERVER_METRICS.get(name, (name, "Value"))
        columns.setdefault(name, (f"The server's own: {title}", unit))
    for column, (title, unit) in columns.items():
        lines = [
            _line(provider, row, _points(own, "start_s", column))
            for (provider, row), own in zip(stages, slices, strict=True)
        ]
        if column != "failed" or any(row["failed"] for _, row in stages):
            y = axis(unit, "percent" if column in SHARES else "number")
            yield Chart(title, axis("Seconds into the stage"), y, lines)


def _line(
    provider: ProviderReport, row: StageRow, points: list[Point], suffix: str = "", **more: Any
) -> Series:
    return series(provider, points, f"{suffix} ({caveat(row)})" if caveat(row) else suffix, **more)


def _points(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> list[Point]:
    factor = 100 if y in SHARES else 1
    return [{"x": row[x], "y": round(row[y] * factor, 3)} for row in rows if row.get(y) is not None]
