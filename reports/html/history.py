"""Charts how providers changed from run to run.

A line joins only what the gate would compare: checks of one model with the same cases, or stages
of one model with the same load and workload. Anything else starts a line of its own, whose label
says how it differs, so no run is left out.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from llmconform.harness.store.stages import StageRow, load_of
from llmconform.harness.verdict.compare_speed import length_mismatch, workload_mismatch
from llmconform.harness.wording import plural
from llmconform.reports.html.charts import Chart, Point, Series, axis, drawable, series
from llmconform.reports.model.loads import has_turns, stage_text, targets_text, workload_text
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import caveat, throughput_of


class Reading(NamedTuple):
    """One figure of one run."""

    provider: ProviderReport
    name: str  # of what was measured, such as a stage
    value: float
    flaw: str = ""
    stage: StageRow | None = None  # whose workload it is of
    scope: object = None  # whatever else must be equal for a line to join two readings


Read = Callable[[ProviderReport], Iterator[Reading]]


def history_charts(runs: Sequence[ProviderReport]) -> list[Chart]:
    """Returns the charts of these reports, each of which is of one run, oldest first."""

    def chart(title: str, unit: str, read: Read) -> Chart:
        readings = [reading for run in runs for reading in read(run)]
        return Chart(title, axis("Date", "date"), axis(unit), _lines(readings))

    return drawable(
        [
            chart("Faults", "Faults found", _faults),
            chart("Highest rate within the targets", "Started a second", _rate_found),
            chart("Throughput", "Tokens a second", _stage_figure(_throughput)),
            chart("Time to first token", "Median, ms", _stage_figure(_first_token)),
            chart("Time to a whole reply", "Median, ms", _stage_figure(_unstreamed_latency)),
            chart("Unusable replies", "Percent of replies", _stage_figure(_unusable)),
        ]
    )


def _faults(run: ProviderReport) -> Iterator[Reading]:
    if run.checks:
        name = plural(len(run.checks), "chosen case") if run.is_selection else "full check"
        flaw = "incomplete" if run.verdict_label.tone == "unknown" or run.summary.partial else ""
        scope = sorted(result.case for result in run.checks), run.is_strict
        yield Reading(run, name + ", strict" * run.is_strict, len(run.faults), flaw, scope=scope)


def _rate_found(run: ProviderReport) -> Iterator[Reading]:
    for speed in (speed for speed in run.speed if speed.is_search):
        best = speed.highest_met
        flaw = caveat(best) if best else "no rate found"
        unit = "conversations" if has_turns(speed.workload) else "requests"
        name = f"{workload_text(speed.workload)}, in {unit}".replace(f"{unit}, in {unit}", unit)
        stage = (best or speed.rows[0]) | {"rate": None}  # which is what the search varies
        yield Reading(
            run, name, load_of(best) if best else 0, flaw, stage, targets_text(speed.settings)
        )


def _stage_figure(figure: Callable[[StageRow], float | None]) -> Read:
    def read(run: ProviderReport) -> Iterator[Reading]:
        # A search tries other rates each time, and its answer has a chart of its own.
        for row in (row for speed in run.speed if not speed.is_search for row in speed.rows):
            if (value := figure(row)) is not None:
                yield Reading(run, stage_text(row), value, caveat(row), row)

    return read


def _throughput(row: StageRow) -> float | None:
    return throughput_of(row) if row["concurrency"] or caveat(row) else None


def _first_token(row: StageRow) -> float | None:
    return row["ttft_ms"]["p50"]


def _unstreamed_latency(row: StageRow) -> float | None:
    return None if row["ttft_ms"]["n"] else row["latency_ms"]["p50"]


def _unusable(row: StageRow) -> float | None:
    return round(100 * (1 - row["reliability"]["share"]), 2) if row["reliability"] else None


def _lines(readings: Sequence[Reading]) -> list[Series]:
    lines: list[list[Reading]] = []
    for reading in readings:
        alike = (line for line in lines if _is_same_measurement(line[0], reading))
        if line := next((line for line in alike if not _difference(line[0], reading)), None):
            line.append(reading)
        else:
            lines.append([reading])
    described = []
    for place, (first, *later) in enumerate(lines):
        earlier = [
            line[0] for line in lines[:place] if line[0].provider.name == first.provider.name
        ]
        original = next((one for one in earlier if _is_same_measurement(one, first)), None)
        suffix = f", {first.name}" + (f" ({_difference(original, first)})" if original else "")
        points = [_point(reading) for reading in (first, *later)]
        described.append(series(first.provider, points, suffix, len(earlier)))
    return described


def _is_same_measurement(old: Reading, new: Reading) -> bool:
    return (old.provider.name, old.name) == (new.provider.name, new.name)


def _difference(old: Reading, new: Reading) -> str | None:
    """Returns why two readings of one measurement cannot be compared, or None if they can."""
    if old.provider.models != new.provider.models:
        return f"model changed to {', '.join(new.provider.models) or 'an unnamed one'}"
    if old.scope != new.scope:
        return f"targets changed to {new.scope}" if new.stage else "other cases"
    if not (old.stage and new.stage):
        return None
    # Failed requests skew the mean lengths, and a bad night must stay on its line.
    is_measured = not (old.flaw or new.flaw)
    return workload_mismatch(old.stage, new.stage) or (
        length_mismatch(old.stage, new.stage) if is_measured else None
    )


def _point(reading: Reading) -> Point:
    started = reading.provider.sources[-1].run.manifest.started
    when, flaw = datetime.fromisoformat(started).timestamp() * 1000, reading.flaw
    return {"x": when, "y": reading.value, "invalid": bool(flaw), "tag": flaw, "note": flaw}
