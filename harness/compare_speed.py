"""Tells a slowdown from noise.

Each figure has two kinds of noise. That within a run is measured, by cutting the stage into
stretches of time and seeing how far their figures scatter, which allows for neighbouring requests
being slow together. That between runs cannot be seen in one pair, so it is a setting.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median, quantiles
from typing import NamedTuple

from llmconform.harness.bench.stages import Row
from llmconform.harness.samples import Stage

FALSE_ALARMS = 0.025  # the chance for a whole comparison, shared out among its figures
SECTIONS = 10
FEWEST_REQUESTS = 5
RESOLUTION_MS = 2.0  # a smaller change in a request's time may be the client's own doing


@dataclass(frozen=True)
class Limits:
    """Both are shares: 0.1 is 10%."""

    slowdown: float = 0.10  # what may pass, however certain it is
    noise: float = 0.02  # the standard deviation of a figure from one run to the next


@dataclass(frozen=True)
class SpeedChange:
    stage: str
    metric: str
    unit: str
    before: float
    after: float
    slowdown: float  # as a share; negative when it got faster
    allowed: float  # the threshold or the noise, whichever is wider

    @property
    def regressed(self) -> bool:
        return self.slowdown > self.allowed


@dataclass(frozen=True)
class _Metric:
    name: str
    column: str
    statistic: Callable[[list[float]], float]
    fewest: int = FEWEST_REQUESTS
    is_throughput: bool = False


def _p90(values: list[float]) -> float:
    return quantiles(values, n=10)[-1]


METRICS = (
    _Metric("time to first token, p50", "ttft_ms", median),
    _Metric("time per output token, p50", "tpot_ms", median),
    _Metric("latency, p50", "latency_ms", median),
    _Metric("latency, p90", "latency_ms", _p90, fewest=100),
    # At a fixed concurrency, throughput is the inverse of mean latency and so shares its noise.
    _Metric("output throughput", "latency_ms", fmean, is_throughput=True),
)


class _Estimate(NamedTuple):
    value: float
    variance: float  # of its logarithm
    freedom: int  # the degrees of freedom of that variance
    resolution: float  # RESOLUTION_MS, as a share of the time that it was measured over


def speed_changes(
    pairs: Sequence[tuple[Stage, Stage]], limits: Limits, targets: int = 1
) -> list[SpeedChange]:
    """Compares each baseline stage with its new one, for one of `targets` targets."""
    estimates = [
        (old.row["stage"], metric, before, after)
        for old, new in pairs
        for metric in METRICS
        if (before := _estimate(old, metric)) and (after := _estimate(new, metric))
    ]
    changes = []
    for stage, metric, before, after in estimates:
        ratio = after.value / before.value
        noise = _noise(before, after, limits.noise, FALSE_ALARMS / len(estimates) / targets)
        changes.append(
            SpeedChange(
                stage,
                metric.name,
                "tokens/s" if metric.is_throughput else "ms",
                before.value,
                after.value,
                slowdown=(1 / ratio if metric.is_throughput else ratio) - 1,
                allowed=max(limits.slowdown, noise, before.resolution),
            )
        )
    return changes


def fails_more(old: Row, new: Row) -> bool:
    """Whether the share of failed requests rose by more than chance explains.

    A server that sheds load serves the rest faster, so timings alone would call it better.
    """
    if not (old["requests"] and new["requests"]):
        return False
    rise = new["failed"] / new["requests"] - old["failed"] / old["requests"]
    pooled = (old["failed"] + new["failed"]) / (old["requests"] + new["requests"])
    error = math.sqrt(pooled * (1 - pooled) * (1 / old["requests"] + 1 / new["requests"]))
    return bool(rise > max(0.01, 3 * error))


def _estimate(stage: Stage, metric: _Metric) -> _Estimate | None:
    values = [value for value in stage.values(metric.column) if value > 0]
    if len(values) < metric.fewest:
        return None
    whole, count = metric.statistic(values), min(SECTIONS, len(values))
    sections = [
        values[len(values) * n // count : len(values) * (n + 1) // count] for n in range(count)
    ]
    scatter = sum(math.log(metric.statistic(section) / whole) ** 2 for section in sections)
    value = whole
    if metric.is_throughput:  # at a given rate, the client sets the throughput
        value = stage.row["output_tokens_per_s"] if stage.row["concurrency"] else 0
    steps = (stage.row.get("output_tokens") or 1) - 1 if metric.column == "tpot_ms" else 1
    resolution = RESOLUTION_MS / (whole * max(1, steps))
    return _Estimate(value, scatter / count / (count - 1), count - 1, resolution) if value else None


def _noise(before: _Estimate, after: _Estimate, between_runs: float, chance: float) -> float:
    """The slowdown that two equal runs exceed with the given chance: Welch's test, on logs."""
    variance = before.variance + after.variance + 2 * between_runs**2
    uncertainty = sum(side.variance**2 / side.freedom for side in (before, after))
    freedom = variance**2 / uncertainty if uncertainty else math.inf
    return math.expm1(_student_quantile(1 - chance, freedom) * math.sqrt(variance))


def _student_quantile(share: float, freedom: float) -> float:
    """Fisher's expansion of Student's t about the normal distribution."""
    z = NormalDist().inv_cdf(share)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
