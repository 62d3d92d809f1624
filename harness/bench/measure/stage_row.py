"""Sums up one stage's samples as a row of the `stages` table."""

from collections import Counter
from collections.abc import Iterator
from math import isnan
from statistics import fmean

from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.measure.breakdown import by_slice, by_turn, cache_figures
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.measure.throughput import (
    Window,
    flows,
    peak_concurrency,
    steady_window,
    whole_window,
)
from llmconform.harness.bench.plan import BenchPlan, Price
from llmconform.harness.stats import spread
from llmconform.harness.store.samples import SampleTable
from llmconform.harness.store.stages import (
    ClientFigures,
    Cost,
    Goodput,
    SampleFigures,
    StageRow,
    mostly_served,
)


def stage_figures(share: WorkerLoad, ledger: Ledger, plan: BenchPlan, label: str) -> StageRow:
    load, workload, samples = share.load, share.workload, ledger.samples
    # A trace's load is never steady, and its quiet spells are part of it.
    window = (
        whole_window(samples)
        if load.speed
        else steady_window(samples, load.concurrency, load.ramp or 0)
    )
    return {
        "target": label,
        "stage": share.name,
        "workload": workload.name,
        "mode": load.mode,
        "concurrency": load.concurrency,
        "rate": load.rate,
        **sample_figures(samples, window, plan.slice_seconds),
        "gap_ms": spread({gap / 100: count for gap, count in ledger.gaps.items()}),
        **_goodput(samples, window, plan),
        "asked_input_tokens": None if workload.kind == "file" else workload.input_tokens.mean,
        "asked_output_tokens": workload.output_tokens.mean,
        **_cost(samples, window, plan.price(label)),
        "started": round(ledger.started, 3),
        "client": _client(ledger),
        "valid": True,  # until the self-checks, which read the figures, say otherwise
        "problems": [],
        "details": ledger.details,
        "notes": [],
        "slo_in_doubt": False,
        "shape": {**workload.settings(), "burstiness": load.burstiness, "cancel": load.cancel},
    }


def sample_figures(
    samples: SampleTable, window: Window, slice_seconds: float | None = None
) -> SampleFigures:
    """Failed requests count as errors, and in no timing or rate."""
    return {
        "requests": samples.served_count + samples.errors.total(),
        "failed": samples.errors.total(),
        "errors": dict(samples.errors),
        "ttft_ms": spread(samples.known("ttft_ms")),
        "first_answer_ms": spread(samples.known("first_answer_ms")),
        "tpot_ms": spread(samples.known("tpot_ms")),
        "latency_ms": spread(samples.known("latency_ms")),
        "requests_per_s": round(window.per_second(flows(samples)), 4),
        "output_tokens_per_s": round(_token_rate(samples, window, "output_tokens"), 3),
        "input_tokens": _mean(samples, "input_tokens"),
        "output_tokens": _mean(samples, "output_tokens"),
        "cached_tokens": _mean(samples, "cached_tokens"),
        "tokens_estimated": samples.tokens_estimated,
        "seconds": round(whole_window(samples).seconds, 3),
        "steady": window.steady,
        "achieved_concurrency": round(window.mean_concurrency(samples), 2),
        "peak_concurrency": peak_concurrency(samples),
        "cancelled": samples.cancelled,
        "input_tokens_per_s": round(_token_rate(samples, window, "input_tokens"), 3),
        **cache_figures(samples),
        "turns": list(by_turn(samples)),
        "slices": list(by_slice(samples, slice_seconds)),
    }


def _meeting(samples: SampleTable, slo: dict[str, float]) -> Iterator[bool]:
    """For each served request. A reply in one chunk has no time per token to miss with."""
    for timings in samples.served(*(f"{metric}_ms" for metric in slo)):
        yield all(
            metric == "tpot" if isnan(ms) else ms <= slo[metric]
            for metric, ms in zip(slo, timings, strict=True)
        )


def slo_in_doubt(row: StageRow, samples: SampleTable, plan: BenchPlan) -> bool:
    """Whether an invalid stage could have gone the other way. A slow client only adds time."""
    if row["valid"] or row["meets_slo"]:
        return not row["valid"] and (plan.find_rate or not mostly_served(row))
    client = row["client"]
    lag = (client["lag_ms"]["max"] or 0) + (client["send_lag_ms"]["max"] or 0)
    lenient = {metric: ms + lag for metric, ms in plan.slo.items()}
    return row["failed"] + sum(_meeting(samples, lenient)) >= plan.attainment * row["requests"]


def _goodput(samples: SampleTable, window: Window, plan: BenchPlan) -> Goodput:
    """A failed request misses the targets."""
    if not plan.slo:
        return Goodput(goodput_per_s=None, slo_met=None, meets_slo=None)
    good = bytes(_meeting(samples, plan.slo))
    met = sum(good) / max(1, len(good) + samples.errors.total())
    return {
        "goodput_per_s": round(window.per_second(flows(samples, good)), 4),
        "slo_met": round(met, 4),
        "meets_slo": met >= plan.attainment,
    }


def _cost(samples: SampleTable, window: Window, price: Price | None) -> Cost:
    if price is None:
        return Cost(cost=None, cost_per_million_output_tokens=None)
    columns = ("input_tokens", "output_tokens")
    tokens_in, tokens_out = (sum(samples.known(column)) for column in columns)
    rate_in, rate_out = (_token_rate(samples, window, column) for column in columns)
    cached = cache_figures(samples)["cached_share"] or 0
    per_second = price.of(rate_in, rate_out, 1, cached)
    per_million = round(per_second / rate_out * 1e6, 6) if rate_out else None
    return {
        "cost": round(price.of(tokens_in, tokens_out, whole_window(samples).seconds, cached), 9),
        "cost_per_million_output_tokens": per_million,
    }


def _client(ledger: Ledger) -> ClientFigures:
    efforts, chunks = ledger.efforts, ledger.counts["chunks"]

    def per_chunk(seconds: float) -> float | None:
        return round(seconds * 1e6 / chunks, 1) if chunks else None

    return {
        "lag_ms": spread(sum((effort.lag_ms for effort in efforts), Counter[float]())),
        "send_lag_ms": spread(ledger.samples.every("send_lag_ms")),
        "cpu_share": round(max((effort.cpu_share for effort in efforts), default=0), 3),
        "cpu_us_per_chunk": per_chunk(sum(effort.cpu_seconds for effort in efforts)),
        "judging_us_per_chunk": per_chunk(ledger.judging_seconds),
        "clock": "kernel" if ledger.counts["kernel_stamped"] else "process",
        "workers": ledger.workers,
        "lost_workers": ledger.lost_workers,
    }


def _token_rate(samples: SampleTable, window: Window, column: str) -> float:
    return window.per_second(flows(samples, samples.known(column)))


def _mean(samples: SampleTable, column: str) -> float | None:
    has_any = next(samples.known(column), None) is not None
    return round(fmean(samples.known(column)), 1) if has_any else None
