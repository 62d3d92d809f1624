"""The fidelity test, which runs with `pytest suites -m fidelity` and takes `fidelity`'s options."""

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.store.run import Run
from llmconform.reports.model.escaping import printable
from llmconform.suites.driver.lifecycle import fill_in_test, prepare_fidelity


@pytest.mark.fidelity
def test_fidelity(
    targets: list[Target], run: Run, pytestconfig: pytest.Config, capsys: pytest.CaptureFixture[str]
) -> None:
    """Every provider serves the model that the reference does."""
    # Imported here because every check collects this file.
    from llmconform.harness.fidelity.store import read_results

    with capsys.disabled():
        if not fill_in_test(pytestconfig.option, targets, run, prepare_fidelity):
            return
    results = read_results(run.as_finished())
    if unmet := [f"{result.info.name}: {result.grade}" for result in results if result.reasons]:
        pytest.fail(printable("\n".join(unmet)), pytrace=False)
