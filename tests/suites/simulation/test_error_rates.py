"""A few runs of the simulation in benchmarks/chance.py, which measures the rates themselves."""

import pytest

from tests.suites.simulation.trials import TRIALS, simulate

each_trial = pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)


async def check_rates(trial, settings, runs):
    caught = 0
    for setting in settings:
        healthy = await simulate(trial, setting, faulty=False, runs=runs)
        faulty = await simulate(trial, setting, faulty=True, runs=runs)
        assert (healthy["fail"], faulty.flips) == (0, 0), setting
        caught += faulty["fail"]
    assert caught


@each_trial
async def test_a_fault_is_caught_and_a_healthy_server_is_not(trial):
    await check_rates(trial, list(trial.settings)[:3], runs=2)


@pytest.mark.slow
@each_trial
async def test_no_verdict_flips_with_any_model(trial):
    await check_rates(trial, trial.settings, runs=8)


async def test_a_model_with_few_openings_does_not_hide_an_ignored_top_p():
    [trial] = [trial for trial in TRIALS if trial.name == "params/top-p"]
    assert await simulate(trial, "five openings", faulty=True, runs=30) == {"fail": 30}
