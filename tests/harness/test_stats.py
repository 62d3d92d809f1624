import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.stats import (
    QUANTILES,
    interval_ranks,
    ratio_interval,
    share_interval,
    sign_test,
    spread,
)


def test_percentiles_are_by_nearest_rank():
    figures = spread(range(1, 101))
    assert [figures[name] for name in ("p50", "p90", "p99", "max", "mean")] == [
        50,
        90,
        99,
        100,
        50.5,
    ]
    assert figures["ci"]["p50"] == [40, 61]  # as in the printed tables for n = 100


@pytest.mark.parametrize(("name", "fewest"), [("p50", 6), ("p90", 36), ("p99", 368)])
def test_a_percentile_needs_enough_values(name, fewest):
    assert name in spread(range(fewest - 1))["unsupported"]
    assert name not in spread(range(fewest))["unsupported"]


def test_no_values_give_no_figures():
    figures = spread([None])
    assert (figures["n"], figures["p50"], figures["mean"]) == (0, None, None)


@pytest.mark.parametrize("quantile", QUANTILES.values())
def test_intervals_cover_the_truth_of_a_skewed_distribution(quantile):
    draw, truth = random.Random(0).expovariate, -math.log(1 - quantile)
    low, high = interval_ranks(400, quantile)
    samples = (sorted(draw(1) for _ in range(400)) for _ in range(300))
    assert 0.93 <= sum(s[low - 1] <= truth <= s[high - 1] for s in samples) / 300 < 1


@given(st.lists(st.integers(0, 50), min_size=1))
def test_counts_give_what_values_give(values):
    figures = spread(values)
    assert figures == spread(Counter(values))
    for name, (low, high) in figures["ci"].items():
        assert (low or 0) <= figures[name] <= (50 if high is None else high)


def test_a_ratio_is_of_the_sums_and_its_interval_is_as_wide_as_theory_says():
    chance = random.Random(1)
    groups = [(chance.gauss(20, 4), 2) for _ in range(100)]
    value, low, high = ratio_interval(groups)
    assert value == pytest.approx(sum(above for above, _ in groups) / 200)
    assert high - low == pytest.approx(2 * 1.96 * 0.2, rel=0.2)


def test_a_share_has_wilsons_interval():
    assert share_interval(0, 10) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert share_interval(81, 263) == pytest.approx((0.3080, 0.2553, 0.3662), abs=1e-4)


def test_the_sign_test_is_exact():
    assert [sign_test(7, 0), sign_test(2, 1), sign_test(0, 0)] == pytest.approx([1 / 128, 0.5, 1])
