"""Percentiles with confidence intervals that assume no particular distribution."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import TypedDict

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
TAIL = 0.025  # left on each side of a 95% interval


class Spread(TypedDict):
    """The figures are None when there are no values, and so is a bound that they cannot give."""

    n: int
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    ci: dict[str, list[float | None]]  # by percentile: low, high
    unsupported: list[str]  # the percentiles whose interval lacks a bound


def spread(values: Iterable[float | None] | Mapping[float, int]) -> Spread:
    """Sums up values, or a count of each value. Percentiles are by nearest rank."""
    counts = values if isinstance(values, Mapping) else Counter(v for v in values if v is not None)
    ordered = sorted(counts)
    last_ranks = list(accumulate(counts[value] for value in ordered))
    n = last_ranks[-1] if ordered else 0

    def ranked(rank: int) -> float | None:
        return round(ordered[bisect_left(last_ranks, rank)], 3) if 1 <= rank <= n else None

    p50, p90, p99 = (ranked(math.ceil(round(n * q, 6))) for q in QUANTILES.values())
    ci = {name: [ranked(rank) for rank in interval_ranks(n, q)] for name, q in QUANTILES.items()}
    return Spread(
        n=n,
        mean=round(math.fsum(value * counts[value] for value in ordered) / n, 3) if n else None,
        p50=p50,
        p90=p90,
        p99=p99,
        max=ranked(n),
        ci=ci,
        unsupported=[name for name, bounds in ci.items() if None in bounds],
    )


def interval_ranks(n: int, quantile: float) -> tuple[int, int]:
    """The ranks, from 1, of the values that enclose the true quantile with 95% confidence.

    How many of n values fall below the true quantile is binomial, whatever their distribution.
    Rank 0 or n + 1 means that the sample is too small to bound that side.
    """
    reach = 8 * math.sqrt(n * quantile * (1 - quantile)) + 8  # nothing lies further from the mean
    first = max(0, int(n * quantile - reach))
    last = min(n, int(n * quantile + reach))
    at_most = list(accumulate(_binomial(n, k, quantile) for k in range(first, last + 1)))
    return first + bisect_left(at_most, TAIL), first + bisect_left(at_most, 1 - TAIL) + 1


def _binomial(n: int, k: int, p: float) -> float:
    log_ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
    return math.exp(log_ways + k * math.log(p) + (n - k) * math.log1p(-p))
