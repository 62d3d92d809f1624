"""Compares benchmark stages: whether they ran the same workload, and whether one is slower.

A figure has two kinds of noise. That within a run is measured: both stages are cut into windows
of time, and each window is compared with its counterpart. This allows for neighbouring requests
being slow together, and cancels a trend that both runs share, such as a queue filling up. The
noise between runs cannot be seen in one pair of them, so it is a setting.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist, fmean
from typing import NamedTuple

from llmconform.harness.stats import percentile
from llmconform.harness.store.stages import StageRow, StoredStage, problems_of

FALSE_ALARM_RATE = 0.01  # the chance for a whole comparison, shared out among its figures
WINDOWS = 12  # into which a stage is cut
MIN_REQUESTS = 5  # that must have succeeded in a stage
RESOLUTION_MS = 2.0  # a smaller change in a request's time may be the client's own doing
CACHE_TOLERANCE = 0.05  # of the input tokens; timing and eviction move the share a little
LENGTH_TOLERANCE = 0.1  # of the mean length of prompts or replies
LOAD_KEYS = ("workload", "mode", "concurrency", "rate", "asked_input_tokens", "asked_output_tokens")
IGNORED_SHAPE_KEYS = ("forced", "prompts", "tools")  # the measured lengths are compared instead


@dataclass(frozen=True)
class Limits:
    """The thresholds of a comparison. Both are shares: 0.1 is 10%."""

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
    min_requests: int = MIN_REQUESTS


_p50 = partial(percentile, quantile=0.5)
_p90 = partial(percentile, quantile=0.9)

# At a fixed concurrency, throughput is the inverse of mean latency and so shares its noise.
THROUGHPUT = _Metric("output throughput", "latency_ms", fmean)
METRICS = (
    _Metric("time to first token, p50", "ttft_ms", _p50),
    _Metric("time per output token, p50", "tpot_ms", _p50),
    _Metric("latency, p50", "latency_ms", _p50),
    _Metric("latency, p90", "latency_ms", _p90, min_requests=100),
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
    return [
        _change(*figure, limits, FALSE_ALARM_RATE / len(figures) / targets) for figure in figures
    ]


def _values(metric: _Metric, stage: StoredStage) -> list[float]:
    return [value for value in stage.values(metric.column) if value > 0]


def _can_measure(metric: _Metric, stage: StoredStage) -> bool:
    """Returns whether a stage has enough requests for the metric, and the server set it.

    The client sets the throughput at a given rate, and the slowest reply sets it in a single wave.
    """
    is_sustained = stage.row["concurrency"] and stage.row["steady"]
    if metric is THROUGHPUT and not (is_sustained and stage.row["output_tokens_per_s"]):
        return False
    return len(_values(metric, stage)) >= metric.min_requests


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
    """Returns the slowdown that equal runs exceed with that chance, by a t-test on logarithms."""
    count = min(WINDOWS, len(before), len(after))

    def deviations(values: list[float]) -> list[float]:
        """Returns how far each window lies from the whole."""
        whole, size = metric.statistic(values), len(values)
        windows = (values[size * n // count : size * (n + 1) // count] for n in range(count))
        return [math.log(metric.statistic(window) / whole) for window in windows]

    within = math.dist(deviations(before), deviations(after)) ** 2 / count / (count - 1)
    variance = within + 2 * between_runs**2
    freedom = (count - 1) * (variance / within) ** 2 if within > 1e-12 else math.inf
    return math.expm1(_student_quantile(1 - chance, freedom) * math.sqrt(variance))


def _student_quantile(share: float, freedom: float) -> float:
    """Returns a quantile of Student's t, by Fisher's expansion about the normal distribution."""
    z = NormalDist().inv_cdf(share)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def workload_mismatch(old: StageRow, new: StageRow) -> str | None:
    """Returns how the load or the workload of two stages differs, or None if it does not."""
    settings = [(key, old.get(key), new.get(key)) for key in LOAD_KEYS]
    before, after = old["shape"], new["shape"]
    if before and after:  # an older run has none
        keys = (key for key in before | after if key not in IGNORED_SHAPE_KEYS)
        settings += ((key, before.get(key), after.get(key)) for key in keys)
    for key, old_value, new_value in settings:
        if old_value != new_value:
            if key == "trace":
                return "the trace, or how it was fitted, changed"
            return f"{key.replace('_', ' ')} changed from {old_value} to {new_value}"
    return None


def stage_mismatch(old: StoredStage, new: StoredStage) -> str | None:
    """Returns why the timings of two stages cannot be compared, or None if they can."""
    if reason := workload_mismatch(old.row, new.row):
        return reason
    for role, stage in (("baseline", old), ("new run", new)):
        if not stage.row["valid"]:
            return f"it is invalid in the {role}. {problems_of(stage.row)}".rstrip(". ")
        if stage.samples.served_count < MIN_REQUESTS:
            return f"fewer than {MIN_REQUESTS} requests succeeded in the {role}"
    return length_mismatch(old.row, new.row)


def length_mismatch(old: StageRow, new: StageRow) -> str | None:
    """Returns how the measured lengths of two stages differ, or None if they are near enough."""
    for column in ("input_tokens", "output_tokens"):
        side, was, now = column.removesuffix("_tokens"), old[column] or 0, new[column] or 0
        if abs(now - was) > LENGTH_TOLERANCE * was:
            return f"the mean {side} length changed from {was:g} to {now:g} tokens"
    return None


def failure_rise(old: StageRow, new: StageRow) -> str | None:
    """Describes a rise in the share of failed requests, if it is more than chance explains.

    A server that sheds load serves the rest faster, so timings alone would call it better.
    """
    if not (old["requests"] and new["requests"]):
        return None
    rise = new["failed"] / new["requests"] - old["failed"] / old["requests"]
    pooled = (old["failed"] + new["failed"]) / (old["requests"] + new["requests"])
    error = math.sqrt(pooled * (1 - pooled) * (1 / old["requests"] + 1 / new["requests"]))
    if rise <= max(0.01, 3 * error):
        return None
    before, after = (f"{row['failed']:,} of {row['requests']:,}" for row in (old, new))
    return f"{after} requests failed, against {before} in the baseline"


def cache_loss(old: StageRow, new: StageRow) -> str | None:
    """Describes a fall in the cached share, if the workload can be cached and both runs give it."""
    before, after = old["cached_share"], new["cached_share"]
    if before is None or after is None or not new["ideal_cached_share"]:
        return None
    if before - after <= CACHE_TOLERANCE:
        return None
    return f"{after:.1%} of the input was cached, against {before:.1%} in the baseline"


def length_warnings(rows: Iterable[StageRow]) -> list[str]:
    """Returns a warning for each pair of targets whose replies differ in length in a stage."""
    by_stage: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if tokens := row["output_tokens"]:
            by_stage[row["stage"]][row["target"]] = tokens
    warnings: dict[tuple[str, str], str] = {}
    for stage, lengths in by_stage.items():
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        if lengths[long] > lengths[short] * (1 + LENGTH_TOLERANCE):
            warnings.setdefault(
                (long, short),
                f"Replies averaged {lengths[long]:,.0f} tokens from {long} but "
                f"{lengths[short]:,.0f} from {short} in {stage}, so their "
                "latencies and rates do not compare.",
            )
    return list(warnings.values())
