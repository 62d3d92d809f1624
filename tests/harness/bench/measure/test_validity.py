import pytest

from llmconform.harness.bench.measure.validity import client_problems
from llmconform.harness.stats import spread


def problems(*, ttft=100, lag=1, send_lag=0.1, cpu=0.3, rate=None, max_lag=None):
    client = {"lag_ms": spread([lag]), "send_lag_ms": spread([send_lag]), "cpu_share": cpu}
    timings = {"ttft_ms": spread([ttft]), "latency_ms": spread([ttft + 900]), "seconds": 10}
    row = {"client": client, "rate": rate, "concurrency": None if rate else 8, **timings}
    return " ".join(client_problems(row, max_lag))


@pytest.mark.parametrize(
    ("signs", "words"),
    [
        ({"lag": 30}, "30 ms late"),
        ({"lag": 3, "max_lag": 2}, "3 ms late"),
        ({"send_lag": 30, "rate": 5}, "30 ms behind schedule"),
        ({"send_lag": 80}, "waited 80 ms for its next request"),
        ({"cpu": 0.97}, "97% of a core"),
    ],
)
def test_each_sign_of_a_bottleneck_is_named(signs, words):
    assert words in problems(**signs)


@pytest.mark.parametrize("signs", [{}, {"lag": 30, "ttft": 2000}, {"send_lag": 30}])
def test_lag_too_small_to_matter_is_no_problem(signs):
    assert problems(**signs) == ""
