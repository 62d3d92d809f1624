"""A smoke test of the simulation: it still runs, and no check is grossly wrong.

So few runs cannot show an error rate of 0.1%. benchmarks/chance.py measures the rates.
"""

import pytest

from tests.support.simulation.trials import TRIALS, simulate

each_trial = pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)


async def check_a_few_runs(trial, settings, runs):
    caught = 0
    for setting in settings:
        healthy = await simulate(trial, setting, faulty=False, runs=runs)
        faulty = await simulate(trial, setting, faulty=True, runs=runs)
        assert (healthy["fail"], faulty.flips) == (0, 0), setting
        caught += faulty["fail"]
    assert caught


@each_trial
async def test_two_runs_catch_the_fault_and_fail_no_healthy_server(trial):
    await check_a_few_runs(trial, list(trial.settings)[:3], runs=2)


@pytest.mark.slow
@each_trial
async def test_eight_runs_of_each_setting_flip_no_verdict(trial):
    await check_a_few_runs(trial, trial.settings, runs=8)


async def test_a_model_with_few_openings_does_not_hide_an_ignored_top_p():
    [trial] = [trial for trial in TRIALS if trial.name == "params/top-p"]
    assert await simulate(trial, "five openings", faulty=True, runs=30) == {"fail": 30}
