from itertools import islice, pairwise
from statistics import fmean, stdev

import pytest

from llmconform.harness.bench.workload.plan import Load, WorkerLoad, affordable
from llmconform.harness.bench.workload.requests import Workload


def test_poisson_gaps_are_exponential_and_the_same_for_every_worker():
    load = Load(rate=50, poisson=True, seed=3)
    times = list(islice(load.arrivals(), 5000))
    gaps = [b - a for a, b in pairwise(times)]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.05)
    assert times[:9] == list(islice(load.arrivals(), 9))


def test_bursty_gaps_keep_the_rate_and_have_the_deviation_asked_for():
    gaps = [b - a for a, b in pairwise(islice(Load(rate=50, burstiness=3).arrivals(), 20_000))]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.02, 0.06), rel=0.1)


@pytest.mark.parametrize(
    ("load", "requests"),
    [
        (Load(rate=10, duration=3), 30),
        (Load(rate=10, duration=2.95, warmup=5), 30),
        (Load(rate=10, duration=3, requests=7), 7),
        (Load(rate=10), 100),
        (Load(rate=1, speed=2, times=(0, 2, 9), requests=3, duration=3), 2),
        (Load(rate=1, speed=2, times=(0, 2, 9), requests=3, duration=60), 3),
        (Load(concurrency=1), 20),
        (Load(concurrency=64), 320),
        (Load(concurrency=64, duration=3), None),
    ],
)
def test_a_stage_s_size(load, requests):
    assert load.sized().requests == requests


def test_workers_share_out_every_request_once_and_by_their_streams():
    load = Load(concurrency=5, requests=48, warmup=2)
    worker_loads = [WorkerLoad(load, Workload(), worker=n, workers=3) for n in range(3)]
    assert sorted(index for worker_load in worker_loads for index in worker_load.indices()) == list(
        range(50)
    )
    assert [
        len(list(worker_load.indices())) / len(worker_load.slots) for worker_load in worker_loads
    ] == [10, 10, 10]


PROMPTS = [{"messages": [], "max_tokens": limit} for limit in (9000, 100, 100)]


@pytest.mark.parametrize(
    ("tokens", "load", "requests"),
    [
        (5000, Load(1, requests=9), 0),
        (-1, Load(1, requests=9), 0),
        (10_000, Load(1, requests=9), 3),
        (20_000, Load(1, duration=60, warmup=2), 4),
        (10**15, Load(1, requests=9), 9),
    ],
)
def test_a_budget_pays_for_the_prompts_in_their_order(tokens, load, requests):
    worker_load = WorkerLoad(load, Workload("file", prompts=PROMPTS))
    assert affordable(worker_load, tokens).load.requests == requests
