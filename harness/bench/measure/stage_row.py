"""Sums up one stage's samples as a row of the `stages` table."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from llmconform.harness.bench.load.collect import StageOutcome
from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.measure.sample import Sample
from llmconform.harness.bench.measure.throughput import (
    Window,
    peak_concurrency,
    steady_window,
    whole_window,
)
from llmconform.harness.bench.plan import BenchPlan, Price
from llmconform.harness.stats import spread
from llmconform.harness.store.stages import ClientFigures, Cost, Goodput, StageRow, mostly_served


def stage_figures(
    share: WorkerLoad, ledger: Ledger, course: StageOutcome, plan: BenchPlan, label: str
) -> StageRow:
    """Failed requests count as errors and as missed targets, and in no timing or rate."""
    load, workload, samples = share.load, share.workload, ledger.samples
    served = [sample for sample in samples if not sample.error]
    window, seconds = steady_window(samples, load), whole_window(samples).seconds
    return {
        "target": label,
        "stage": share.name,
        "workload": workload.kind,
        "mode": load.mode,
        "concurrency": load.concurrency,
        "rate": load.rate,
        "requests": len(samples),
        "failed": len(samples) - len(served),
        "errors": dict(Counter(sample.error for sample in samples if sample.error)),
        "ttft_ms": spread(sample.ttft_ms for sample in served),
        "first_answer_ms": spread(sample.first_answer_ms for sample in served),
        "tpot_ms": spread(sample.tpot_ms for sample in served),
        "latency_ms": spread(sample.latency_ms for sample in served),
        "gap_ms": spread(ledger.gaps_ms),
        "requests_per_s": round(window.per_second((sample, 1) for sample in served), 4),
        "output_tokens_per_s": round(_token_rate(window, served, "output_tokens"), 3),
        **_goodput(samples, window, plan),
        "input_tokens": _mean(sample.input_tokens for sample in served),
        "output_tokens": _mean(sample.output_tokens for sample in served),
        "cached_tokens": _mean(sample.cached_tokens for sample in served),
        "asked_input_tokens": None if workload.prompts else workload.input_tokens.mean,
        "asked_output_tokens": workload.output_tokens.mean,
        "tokens_estimated": any(sample.tokens_estimated for sample in served),
        **_cost(served, window, seconds, plan.price(label)),
        "started": round(course.started, 3),
        "seconds": round(seconds, 3),
        "steady": window.steady,
        "achieved_concurrency": round(window.mean_concurrency(samples), 2),
        "peak_concurrency": peak_concurrency(samples),
        "client": _client(ledger, course),
        "valid": True,  # until the self-checks, which read the figures, say otherwise
        "problems": [],
        "notes": [],
    }


def _meets(sample: Sample, slo: dict[str, float]) -> bool:
    """A reply in one chunk has no time per token to miss with; any other gap is a miss."""
    timings = {metric: getattr(sample, f"{metric}_ms") for metric in slo}
    return not sample.error and all(
        metric == "tpot" if ms is None else ms <= slo[metric] for metric, ms in timings.items()
    )


def slo_in_doubt(row: StageRow, samples: list[Sample], plan: BenchPlan) -> bool:
    """Whether an invalid stage could have gone the other way. A slow client only adds time."""
    if row["valid"] or row["meets_slo"]:
        return not row["valid"] and (plan.find_rate or not mostly_served(row))
    client = row["client"]
    lag = (client["lag_ms"]["max"] or 0) + (client["send_lag_ms"]["max"] or 0)
    lenient = {metric: ms + lag for metric, ms in plan.slo.items()}
    excused = sum(bool(sample.error) or _meets(sample, lenient) for sample in samples)
    return excused >= plan.attainment * len(samples)


def _goodput(samples: list[Sample], window: Window, plan: BenchPlan) -> Goodput:
    if not plan.slo:
        return Goodput(goodput_per_s=None, slo_met=None, meets_slo=None)
    good = [sample for sample in samples if _meets(sample, plan.slo)]
    met = len(good) / max(1, len(samples))
    return {
        "goodput_per_s": round(window.per_second((sample, 1) for sample in good), 4),
        "slo_met": round(met, 4),
        "meets_slo": met >= plan.attainment,
    }


def _cost(served: list[Sample], window: Window, seconds: float, price: Price | None) -> Cost:
    if price is None:
        return Cost(cost=None, cost_per_million_output_tokens=None)
    columns = ("input_tokens", "output_tokens")
    tokens_in, tokens_out = (sum(getattr(s, column) for s in served) for column in columns)
    rate_in, rate_out = (_token_rate(window, served, column) for column in columns)
    per_million = round(price.of(rate_in, rate_out, 1) / rate_out * 1e6, 6) if rate_out else None
    return {
        "cost": round(price.of(tokens_in, tokens_out, seconds), 9),
        "cost_per_million_output_tokens": per_million,
    }


def _client(ledger: Ledger, course: StageOutcome) -> ClientFigures:
    efforts = course.efforts

    def per_chunk(seconds: float) -> float | None:
        return round(seconds * 1e6 / ledger.chunks, 1) if ledger.chunks else None

    return {
        "lag_ms": spread(sum((effort.lag_ms for effort in efforts), Counter[float]())),
        "send_lag_ms": spread(sample.send_lag_ms for sample in ledger.samples),
        "cpu_share": round(max((effort.cpu_share for effort in efforts), default=0), 3),
        "cpu_us_per_chunk": per_chunk(sum(effort.cpu_seconds for effort in efforts)),
        "judging_us_per_chunk": per_chunk(ledger.cpu_seconds),
        "clock": "kernel" if ledger.kernel_stamped else "process",
        "workers": course.workers,
        "lost_workers": course.lost_workers,
    }


def _token_rate(window: Window, served: list[Sample], column: str) -> float:
    return window.per_second((sample, getattr(sample, column)) for sample in served)


def _mean(counts: Iterable[int | None]) -> float | None:
    known = [count for count in counts if count is not None and abs(count) < 2**31]
    return round(fmean(known), 1) if known else None
