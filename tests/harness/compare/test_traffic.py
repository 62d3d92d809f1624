import random

import pytest

from llmconform.harness.compare.gate import compare
from tests.support.runs import make_run, simulated_stage

CACHED = {"cached_share": 0.6, "ideal_cached_share": 0.62, "shape": {"trace": 1, "think_s": [0, 0]}}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"cached_share": 0.57}, 0, ""),
        ({"cached_share": 0.2}, 1, "20.0% of the input was cached, against 60.0%"),
        ({"cached_share": 0.2, "ideal_cached_share": None}, 0, ""),
        ({"shape": {"trace": 2, "think_s": [0, 0]}}, 2, "the trace, or how it was fitted"),
        ({"shape": {"trace": 1, "think_s": [1, 5]}}, 2, "think s changed"),
    ],
)
def test_a_lost_cache_is_a_regression_and_another_load_an_obstacle(tmp_path, change, status, words):
    runs = [
        make_run(tmp_path / name, simulated_stage(random.Random(0), requests=20, **row))
        for name, row in (("old", CACHED), ("new", CACHED | change))
    ]
    comparison = compare(*runs)
    [target] = comparison.targets
    assert comparison.exit_status == status
    assert words in " ".join(target.failing_stages + target.obstacles)
