"""A stage's figures by turn of the conversation, and by slice of time."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from math import isnan

from llmconform.harness.bench.measure.throughput import Flow, flows
from llmconform.harness.stats import percentile
from llmconform.harness.store.samples import SampleTable
from llmconform.harness.store.stages import CacheFigures, SliceFigures, TurnFigures

MOST_TURNS = 50  # later ones are counted with the last
USUAL_SLICES, MOST_SLICES = 60, 2000
WIDTHS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600)  # seconds


class _Group:
    """Some of a table's served requests, by row number."""

    def __init__(self, samples: SampleTable, rows: Sequence[int]) -> None:
        self._samples, self._rows = samples, rows

    def known(self, column: str) -> list[float]:
        return list(filterfalse(isnan, map(self._samples.every(column).__getitem__, self._rows)))

    def percentile(self, column: str, quantile: float = 0.5) -> float | None:
        values = self.known(column)
        return round(percentile(values, quantile), 3) if values else None


def cache_figures(requests: SampleTable | _Group) -> CacheFigures:
    """Some servers leave the count out when it is 0, so one count speaks for every request."""
    whole = sum(requests.known("input_tokens"))

    def share(column: str) -> float | None:
        has_any = next(iter(requests.known(column)), None) is not None
        return round(sum(requests.known(column)) / whole, 4) if has_any and whole else None

    return {
        "cached_share": share("cached_tokens"),
        "ideal_cached_share": share("ideal_cached_tokens"),
    }


def _grouped(samples: SampleTable, keys: Iterable[int]) -> defaultdict[int, "array[int]"]:
    groups: defaultdict[int, array[int]] = defaultdict(lambda: array("L"))
    for row, key in zip(samples.served_rows(), keys, strict=False):
        groups[key].append(row)
    return groups


def by_turn(samples: SampleTable) -> Iterator[TurnFigures]:
    turns = (min(int(turn), MOST_TURNS) for turn in samples.known("turn"))
    for turn, rows in sorted(_grouped(samples, turns).items()):
        group = _Group(samples, rows)
        yield {
            "turn": turn,
            "requests": len(rows),
            "input_tokens": round(sum(group.known("input_tokens")) / len(rows), 1),
            "ttft_ms": group.percentile("ttft_ms"),
            "latency_ms": group.percentile("latency_ms") or 0.0,
            **cache_figures(group),
        }


def by_slice(samples: SampleTable, width: float | None = None) -> Iterator[SliceFigures]:
    """From the stage's start. The last slice takes what is left over, and so may be longer."""
    end = max(samples.every("end_s"), default=0.0)
    width = width or next((w for w in WIDTHS if end / w <= USUAL_SLICES), end / USUAL_SLICES)
    width = max(width, end / MOST_SLICES)
    if (count := math.floor(end / width)) < 2:
        return
    axis = _Axis(width, count)
    starts, ends = samples.every("start_s"), samples.every("end_s")
    tokens = axis.spread(flows(samples, samples.known("output_tokens")))
    busy = axis.spread((a, b, b - a) for a, b in zip(starts, ends, strict=True))
    started = axis.spread((start, start, 1) for start in starts)
    failed = axis.spread((ends[row], ends[row], 1) for row in samples.failed_rows())
    groups = _grouped(samples, map(axis.slice_at, samples.known("start_s")))
    for number in range(count):
        seconds = width if number < count - 1 else end - width * number
        group = _Group(samples, groups[number])
        yield {
            "start_s": round(number * width, 3),
            "seconds": round(seconds, 3),
            "started": round(started[number]),
            "failed": round(failed[number]),
            "in_flight": round(busy[number] / seconds, 2),
            "output_tokens_per_s": round(tokens[number] / seconds, 1),
            "ttft_p50_ms": group.percentile("ttft_ms"),
            "ttft_p99_ms": group.percentile("ttft_ms", 0.99),
            "tpot_p50_ms": group.percentile("tpot_ms"),
            "latency_p50_ms": group.percentile("latency_ms"),
            "cached_share": cache_figures(group)["cached_share"],
            "server": {},
        }


class _Axis:
    def __init__(self, width: float, count: int) -> None:
        self._width, self._count = width, count

    def slice_at(self, moment: float) -> int:
        return max(0, min(int(moment / self._width), self._count - 1))

    def spread(self, amounts: Iterable[Flow]) -> list[float]:
        """How much of them falls in each slice."""
        totals = [0.0] * self._count
        for start, end, amount in amounts:
            first, last = self.slice_at(start), self.slice_at(end)
            left, moment = amount, start
            for number in range(first, last):
                edge = (number + 1) * self._width
                totals[number] += (part := amount * (edge - moment) / (end - start))
                left, moment = left - part, edge
            totals[last] += left
        return totals
