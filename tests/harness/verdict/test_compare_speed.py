import random

import pytest

from llmconform.harness.verdict.compare import compare
from llmconform.harness.verdict.compare_speed import Limits, length_warnings, speed_changes
from tests.support.runs import make_run, simulated_run, simulated_stage, table_of

DEFAULTS = Limits()


def regressed(before, after, limits=DEFAULTS):
    changes = speed_changes(list(zip(before, after, strict=True)), limits)
    return {change.metric for change in changes if change.regressed}


def steady(**options):
    return [simulated_stage(random.Random(0), scatter=0, **options)]


@pytest.mark.slow
def test_equal_runs_pass_and_slowdowns_of_a_fifth_are_caught():
    """The noise and sample size that docs/ci.md states."""
    draw, passed, caught, caught_alone = random.Random(8), 0, 0, 0
    for _ in range(100):
        baseline = simulated_run(draw)
        passed += not regressed(baseline, simulated_run(draw))
        caught += bool(regressed(baseline, simulated_run(draw, ttft=1.2, tpot=1.2)))
        caught_alone += bool(regressed(baseline, simulated_run(draw, ttft=1.2)))
    assert min(passed, caught, caught_alone) >= 95


def test_a_certain_slowdown_must_still_pass_the_threshold():
    assert not regressed(steady(), steady(ttft=1.09))
    assert regressed(steady(), steady(ttft=1.11)) == {"time to first token, p50"}
    assert not regressed(steady(), steady(ttft=1.11), Limits(slowdown=0.15))


def test_a_slowdown_beyond_the_threshold_must_also_pass_the_noise():
    def scattered(ttft):
        return [simulated_stage(random.Random(ttft), requests=20, scatter=0.5, ttft=ttft)]

    [first_token, *_] = speed_changes([(*scattered(1), *scattered(1.5))], DEFAULTS)
    assert 0.1 < first_token.slowdown < first_token.allowed
    assert regressed(scattered(1), scattered(5))
    assert not regressed(steady(), steady(ttft=1.2), Limits(noise=0.1))


def test_a_trend_that_both_runs_share_is_not_noise():
    def queueing(pace):
        [stage] = steady(requests=64)
        samples = table_of(
            row | {"ttft_ms": pace * (row["index"] + 1)} for row in stage.sample_rows
        )
        return [stage._replace(samples=samples)]

    assert regressed(queueing(100), queueing(120)) == {"time to first token, p50"}


def test_a_change_too_small_to_time_is_no_slowdown():
    assert not regressed(steady(ttft=0.005, tpot=0.001), steady(ttft=0.01, tpot=0.001))


def test_throughput_counts_only_where_the_server_sets_it():
    assert regressed(steady(), steady(output_tokens_per_s=100)) == {"output throughput"}
    paced = [[stage._replace(row=stage.row | {"concurrency": None})] for stage in steady() * 2]
    paced[1][0].row["output_tokens_per_s"] = 100
    assert not regressed(*paced)


def test_a_single_wave_of_requests_is_weighed_by_its_latency_and_not_its_throughput():
    draw = random.Random(0)
    pair = simulated_stage(draw, 64, 64), simulated_stage(draw, 64, 64, tpot=1.5)
    changes = {change.metric: change for change in speed_changes([pair], Limits())}
    assert "output throughput" not in changes
    assert changes["latency, p50"].regressed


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
def test_a_lost_cache_is_a_regression_and_another_load_a_blocker(tmp_path, change, status, words):
    runs = [
        make_run(tmp_path / name, simulated_stage(random.Random(0), requests=20, **row))
        for name, row in (("old", CACHED), ("new", CACHED | change))
    ]
    comparison = compare(*runs)
    [target] = comparison.targets
    assert comparison.exit_status == status
    assert words in " ".join(target.failing_stages + target.blockers)


def test_targets_whose_replies_differ_in_length_get_a_warning():
    def rows(*lengths):
        return [{"target": f"t{n}", "stage": "c8", "output_tokens": n} for n in lengths]

    assert length_warnings(rows(100)) == length_warnings(rows(100, 95, None)) == []
    [warning] = length_warnings(rows(60, 100, 80))
    assert "100 tokens from t100 but 60 from t60" in warning
