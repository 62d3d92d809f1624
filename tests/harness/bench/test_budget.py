import pytest

from llmconform.harness.bench.budget import affordable
from llmconform.harness.bench.workload.plan import Load, WorkerLoad
from llmconform.harness.bench.workload.requests import Workload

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
