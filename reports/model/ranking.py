"""Says which provider is fastest, from the stages that all of them ran alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmconform.harness.store.stages import Duration, StageRow
from llmconform.harness.verdict.compare_speed import Limits, length_warnings, workload_mismatch
from llmconform.harness.wording import capitalised, in_words, number
from llmconform.reports.model.escaping import quoted
from llmconform.reports.model.loads import at_load, rate_text, workload_text
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.speed import SpeedSummary, best_throughput, throughput_of

LEAST_LEAD = 1 + Limits().slowdown  # as in the gate, a smaller gap could be the machine's noise

Entrants = dict[ProviderReport, SpeedSummary]


class Figure(NamedTuple):
    """One provider's figure. A larger `merit` is better, and lies between `low` and `high`."""

    provider: ProviderReport
    text: str
    unit: str  # which a sentence gives only once
    merit: float
    low: float
    high: float


def rankings(providers: Sequence[ProviderReport]) -> list[str]:
    """Returns a paragraph for each workload that several providers ran."""
    by_workload: defaultdict[str, Entrants] = defaultdict(dict)
    for provider in providers:
        for speed in provider.speed:
            by_workload[speed.workload][provider] = speed
    paragraphs = []
    for workload, entrants in by_workload.items():
        if len(entrants) > 1:
            lead_in = f"{capitalised(workload_text(workload))}: " if len(by_workload) > 1 else ""
            paragraphs.append(lead_in + " ".join(_sentences(entrants)))
    return paragraphs


def _sentences(entrants: Entrants) -> Iterator[str]:
    measured = {one: speed for one, speed in entrants.items() if speed.clean_rows}
    found = []
    if len(measured) > 1:
        is_search = all(speed.is_search for speed in measured.values())
        found = list(_by_rate(measured) if is_search else _by_stage(measured))
    yield from found or ["None can be called fastest, since they share no valid measurement."]
    if found and (others := [quoted(one.title) for one in entrants if one not in measured]):
        yield f"This leaves out {in_words(others)}, for want of a stage without failures."
    if found and len({model for one in measured for model in one.models}) > 1:
        yield "Their models have different names."


def _by_rate(entrants: Entrants) -> Iterator[str]:
    speed = next(iter(entrants.values()))
    example = speed.rows[0]
    figures = []
    for provider, own in entrants.items():
        same_targets = all(
            own.settings.get(k) == speed.settings.get(k) for k in ("slo", "attainment")
        )
        if not same_targets or workload_mismatch(example, own.rows[0] | {"rate": example["rate"]}):
            return
        rate = (own.highest_met["rate"] or 0) if own.highest_met else 0
        text = rate_text(rate, own.workload) if rate else "no rate"
        figures.append(Figure(provider, text, "", rate, rate, rate))
    if any(figure.merit for figure in figures):
        yield _ranking(
            figures, "holds the highest rate within the targets", "hold about the same rate"
        )


def _by_stage(entrants: Entrants) -> Iterator[str]:
    if not (shared := _shared_stages(entrants)):
        return
    rows = [row for own in shared.values() for row in own]
    best = {provider: best_throughput(own) for provider, own in shared.items()}
    if length_warnings(rows):
        yield "Their replies differ in length, so their throughput cannot be compared."
    elif any(best.values()):
        within = " within the targets" if rows[0]["meets_slo"] is not None else ""
        loads = {at_load(row) if row else "" for row in best.values()}
        load = "With each at its best load" if len(loads) > 1 else capitalised(*loads)
        figures = [_throughput(one, row) for one, row in best.items()]
        ranking = _ranking(figures, f"is fastest{within}", f"are about equally fast{within}")
        yield f"{load}, {ranking}"
    else:
        yield from _by_time(shared, -1, "latency_ms", "finishes replies", "the whole reply")
    yield from _by_time(shared, 0, "ttft_ms", "sends the first token", "the first token")


def _shared_stages(entrants: Entrants) -> dict[ProviderReport, list[StageRow]]:
    """Returns each provider's clean stages that all the others ran too, lightest first."""
    shared = defaultdict(list)
    for example in next(iter(entrants.values())).clean_rows:
        alike = {
            provider: row
            for provider, speed in entrants.items()
            for row in speed.clean_rows
            if not workload_mismatch(example, row)
        }
        for provider, row in alike.items() if len(alike) == len(entrants) else ():
            shared[provider].append(row)
    return shared


def _throughput(provider: ProviderReport, row: StageRow | None) -> Figure:
    if not row:
        return Figure(provider, "no stage that met them", "", 0, 0, 0)
    tokens = throughput_of(row)
    return Figure(provider, number(tokens), "tokens a second", tokens, tokens, tokens)


def _by_time(
    shared: dict[ProviderReport, list[StageRow]], place: int, key: Duration, deed: str, measure: str
) -> Iterator[str]:
    figures = []
    for provider, rows in shared.items():
        spread = rows[place][key]
        if not (median := spread["p50"]):
            return
        low, high = spread["ci"]["p50"]
        merits = 1 / median, 1 / high if high else 0, 1 / low if low else float("inf")
        figures.append(Figure(provider, number(median), "ms", *merits))
    ranking = _ranking(figures, f"{deed} soonest", f"are too close to rank on {measure}")
    yield f"{capitalised(at_load(rows[place]))}, {ranking}"


def _ranking(figures: list[Figure], alone: str, together: str) -> str:
    """Names the best, together with any that its lead over is within the noise."""
    best, *rest = sorted(figures, key=lambda figure: -figure.merit)
    level = [one for one in rest if one.merit * LEAST_LEAD > best.merit or one.high > best.low]
    leaders = in_words([quoted(one.provider.title) for one in [best, *level]])
    leading = f"{in_words([one.text for one in [best, *level]])} {best.unit}".rstrip()
    text = f"{leaders} {together if level else alone}: {leading}"
    behind = [f"{one.text} for {quoted(one.provider.title)}" for one in rest if one not in level]
    return f"{text}, against {in_words(behind, most=3)}." if behind else f"{text}."
