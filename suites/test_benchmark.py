"""The load test, which runs with `pytest suites -m benchmark` and takes `bench`'s options."""

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.summary import summarise
from llmconform.reports.model.escaping import printable
from llmconform.suites.driver.lifecycle import fill_in_test, prepare_benchmark


@pytest.mark.benchmark
def test_load(
    targets: list[Target], run: Run, pytestconfig: pytest.Config, capsys: pytest.CaptureFixture[str]
) -> None:
    """Every reply under load obeys the rules."""
    with capsys.disabled():
        if not fill_in_test(pytestconfig.option, targets, run, prepare_benchmark):
            return
    summaries = summarise(run.as_finished()).targets
    if reasons := [f"{one.info.name}: {why.sentence}" for one in summaries for why in one.reasons]:
        pytest.fail(printable("\n".join(reasons)), pytrace=False)
