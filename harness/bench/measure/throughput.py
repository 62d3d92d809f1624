"""Rates and concurrency, taken over the part of a stage in which the load was fully on."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import repeat
from math import isnan
from statistics import median
from typing import NamedTuple

from llmconform.harness.store.samples import SampleTable

SHORTEST_STEADY = 0.75  # of a typical request's time; a briefer window would be noise

Flow = tuple[float, float, float]  # an amount that came evenly: from when, until when, how much


class Window(NamedTuple):
    start: float
    end: float
    steady: bool

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 1e-6)

    def per_second(self, flows: Iterable[Flow]) -> float:
        total = 0.0
        for first, last, amount in flows:
            if not self.steady or (self.start < first and last <= self.end):
                total += amount
            elif last > first:
                total += amount * self._overlap(first, last) / (last - first)
        return total / self.seconds

    def mean_concurrency(self, samples: SampleTable) -> float:
        return (
            sum(map(self._overlap, samples.every("start_s"), samples.every("end_s"))) / self.seconds
        )

    def _overlap(self, start: float, end: float) -> float:
        return max(0.0, min(end, self.end) - max(start, self.start))


def flows(samples: SampleTable, amounts: Iterable[float] | None = None) -> Iterator[Flow]:
    """Each served request's amount, by default 1, from its first token to its last."""
    timings = samples.served("start_s", "ttft_ms", "latency_ms")
    for (start, ttft, latency), amount in zip(timings, amounts or repeat(1.0), strict=False):
        yield start + (0 if isnan(ttft) else ttft / 1000), start + latency / 1000, amount


def whole_window(samples: SampleTable) -> Window:
    start = min(samples.every("start_s"), default=0.0)
    return Window(start, max(samples.every("end_s"), default=0.0), steady=False)


def steady_window(samples: SampleTable, streams: int | None, ramp: float = 0) -> Window:
    """From the end of the ramp until the last request or conversation begins, or else the whole."""
    if not samples.served_count:
        return whole_window(samples)
    turns = zip(samples.every("start_s"), samples.every("turn"), strict=True)
    openings = array("d", (start for start, turn in turns if isnan(turn) or turn == 1))
    if streams:
        start = max([*nsmallest(streams, openings), ramp])
    else:  # a rate is fully on once replies end as well as begin
        longest = max(samples.known("turn"), default=None)
        first_end = min(
            end for end, turn in samples.served("end_s", "turn") if longest in (None, turn)
        )
        # From one arrival to another, or the window would hold a part of a gap too many.
        start = min((at for at in openings if at >= first_end), default=first_end)
    last_start = max(openings, default=0.0)
    typical = median(end - began for began, end in samples.served("start_s", "end_s"))
    if last_start - start < SHORTEST_STEADY * typical:
        return whole_window(samples)
    return Window(start, last_start, steady=True)


def peak_concurrency(samples: SampleTable) -> int:
    ends = array("d", sorted(samples.every("end_s")))
    starts = enumerate(sorted(samples.every("start_s")), 1)
    return max((begun - bisect_right(ends, start) for begun, start in starts), default=0)
