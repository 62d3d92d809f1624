import random

import pytest

from llmconform.harness.bench.measure.figures import slo_in_doubt
from llmconform.harness.bench.workload.plan import BenchPlan
from llmconform.harness.stats import spread
from llmconform.harness.verdict.latency_targets import target_misses
from tests.support.runs import simulated_stage


@pytest.mark.parametrize(("lag", "found"), [(20, "targets-missed"), (200, "targets-in-doubt")])
def test_a_slow_client_casts_doubt_only_on_a_miss_that_it_could_explain(lag, found):
    missed = {"valid": False, "meets_slo": False, "slo_met": 0.0}
    row, samples = simulated_stage(random.Random(0), scatter=0, requests=20, **missed)
    row["client"]["lag_ms"] = spread([lag])
    row["slo_in_doubt"] = slo_in_doubt(row, samples, BenchPlan([], [], slo={"ttft": 50}))
    assert [reason.kind for reason in target_misses([row])] == [found]


def test_each_workload_must_meet_the_targets_in_some_stage():
    def row(workload, streams, met):
        options = {"workload": workload, "meets_slo": met, "slo_met": float(met)}
        return simulated_stage(random.Random(0), streams, requests=8, **options).row

    [miss] = target_misses([row("text", 1, True), row("text", 8, False), row("tools", 1, False)])
    assert (miss.kind, miss.subject) == ("targets-missed", "tools")
