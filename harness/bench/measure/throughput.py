"""Rates and concurrency, taken over the part of a stage in which the load was fully on."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from llmconform.harness.bench.measure.sample import Sample
from llmconform.harness.bench.plan import Load

SHORTEST_STEADY = 0.75  # of a typical request's time; a briefer window would be noise


class Window(NamedTuple):
    start: float
    end: float
    steady: bool

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 1e-6)

    def per_second(self, amounts: Iterable[tuple[Sample, float]]) -> float:
        """Each amount flows evenly from its request's first token to its last."""
        total = 0.0
        for sample, amount in amounts:
            first = sample.start_s + (sample.ttft_ms or 0) / 1000
            last = sample.start_s + (sample.latency_ms or 0) / 1000
            if not self.steady:
                total += amount
            elif last > first:
                total += amount * self._overlap(first, last) / (last - first)
            elif self.start < last <= self.end:
                total += amount
        return total / self.seconds

    def mean_concurrency(self, samples: Sequence[Sample]) -> float:
        return sum(self._overlap(s.start_s, s.end_s) for s in samples) / self.seconds

    def _overlap(self, start: float, end: float) -> float:
        return max(0.0, min(end, self.end) - max(start, self.start))


def whole_window(samples: Sequence[Sample]) -> Window:
    start = min((sample.start_s for sample in samples), default=0.0)
    return Window(start, max((sample.end_s for sample in samples), default=0.0), steady=False)


def steady_window(samples: Sequence[Sample], load: Load) -> Window:
    """From the end of the ramp to the last request's start, or else the whole stage."""
    starts = sorted(sample.start_s for sample in samples)
    served = [sample for sample in samples if not sample.error]
    if not served:
        return whole_window(samples)
    if load.concurrency:
        start = max(starts[: load.concurrency][-1], load.ramp or 0)
    else:  # a rate is fully on once replies end as well as begin
        start = min(sample.end_s for sample in served)
    typical = median(sample.end_s - sample.start_s for sample in served)
    if starts[-1] - start < SHORTEST_STEADY * typical:
        return whole_window(samples)
    return Window(start, starts[-1], steady=True)


def peak_concurrency(samples: Sequence[Sample]) -> int:
    steps = sorted([(s.start_s, 1) for s in samples] + [(s.end_s, -1) for s in samples])
    return max(accumulate(step for _, step in steps), default=0)
