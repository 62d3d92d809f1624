"""Tells a slowdown from noise.

A figure has two kinds of noise. That within a run is measured: both stages are cut into stretches
of time, and each stretch is compared with its counterpart. This allows for neighbouring requests
being slow together, and cancels a trend that both runs share, such as a queue filling up. The
noise between runs cannot be seen in one pair of them, so it is a setting.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist, fmean
from typing import NamedTuple

from llmconform.harness.stats import percentile
from llmconform.harness.store.stages import StageRow, StoredStage

FALSE_ALARMS = 0.01  # the chance for a whole comparison, shared out among its figures
STRETCHES = 12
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


class _Metric(NamedTuple):
    name: str
    column: str
    statistic: Callable[[list[float]], float]
    fewest: int = FEWEST_REQUESTS


_p50, _p90 = partial(percentile, quantile=0.5), partial(percentile, quantile=0.9)

# At a fixed concurrency, throughput is the inverse of mean latency and so shares its noise.
THROUGHPUT = _Metric("output throughput", "latency_ms", fmean)
METRICS = (
    _Metric("time to first token, p50", "ttft_ms", _p50),
    _Metric("time per output token, p50", "tpot_ms", _p50),
    _Metric("latency, p50", "latency_ms", _p50),
    _Metric("latency, p90", "latency_ms", _p90, fewest=100),
    THROUGHPUT,
)


def speed_changes(
    pairs: Sequence[tuple[StoredStage, StoredStage]], limits: Limits, targets: int = 1
) -> list[SpeedChange]:
    """Compares each baseline stage with its new one, for one of `targets` targets."""
    figures = [
        (metric, old, new)
        for old, new in pairs
        for metric in METRICS
        if _can_measure(metric, old) and _can_measure(metric, new)
    ]
    return [_change(*figure, limits, FALSE_ALARMS / len(figures) / targets) for figure in figures]


def fails_more(old: StageRow, new: StageRow) -> bool:
    """Whether the share of failed requests rose by more than chance explains.

    A server that sheds load serves the rest faster, so timings alone would call it better.
    """
    if not (old["requests"] and new["requests"]):
        return False
    rise = new["failed"] / new["requests"] - old["failed"] / old["requests"]
    pooled = (old["failed"] + new["failed"]) / (old["requests"] + new["requests"])
    error = math.sqrt(pooled * (1 - pooled) * (1 / old["requests"] + 1 / new["requests"]))
    return bool(rise > max(0.01, 3 * error))


def _values(metric: _Metric, stage: StoredStage) -> list[float]:
    return [value for value in stage.values(metric.column) if value > 0]


def _can_measure(metric: _Metric, stage: StoredStage) -> bool:
    """The client sets the throughput at a given rate, and the slowest reply in a single wave."""
    row = stage.row
    if metric is THROUGHPUT and not (
        row["concurrency"] and row["steady"] and row["output_tokens_per_s"]
    ):
        return False
    return len(_values(metric, stage)) >= metric.fewest


def _change(
    metric: _Metric, old: StoredStage, new: StoredStage, limits: Limits, chance: float
) -> SpeedChange:
    sides = _values(metric, old), _values(metric, new)
    before, after = map(metric.statistic, sides)
    steps = (old.row["output_tokens"] or 1) - 1 if metric.column == "tpot_ms" else 1
    resolution = RESOLUTION_MS / (before * max(1, steps))
    allowed = max(limits.slowdown, resolution, _noise(metric, *sides, limits.noise, chance))
    unit, ratio = "ms", after / before
    if metric is THROUGHPUT:
        before, after = old.row["output_tokens_per_s"], new.row["output_tokens_per_s"]
        unit, ratio = "tokens/s", before / after
    return SpeedChange(old.row["stage"], metric.name, unit, before, after, ratio - 1, allowed)


def _noise(
    metric: _Metric, before: list[float], after: list[float], between_runs: float, chance: float
) -> float:
    """The slowdown that two equal runs exceed with the given chance: a t-test, on logarithms."""
    count = min(STRETCHES, len(before), len(after))

    def shape(values: list[float]) -> list[float]:
        """How far each stretch lies from the whole."""
        whole, size = metric.statistic(values), len(values)
        stretches = (values[size * n // count : size * (n + 1) // count] for n in range(count))
        return [math.log(metric.statistic(stretch) / whole) for stretch in stretches]

    within = math.dist(shape(before), shape(after)) ** 2 / count / (count - 1)
    variance = within + 2 * between_runs**2
    freedom = (count - 1) * (variance / within) ** 2 if within > 1e-12 else math.inf
    return math.expm1(_student_quantile(1 - chance, freedom) * math.sqrt(variance))


def _student_quantile(share: float, freedom: float) -> float:
    """Fisher's expansion of Student's t about the normal distribution."""
    z = NormalDist().inv_cdf(share)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
