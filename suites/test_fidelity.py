"""The fidelity test, which runs with `pytest suites -m fidelity` and takes `fidelity`'s options."""

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.store.run import Run


@pytest.mark.fidelity
def test_fidelity(
    targets: list[Target], run: Run, pytestconfig: pytest.Config, capsys: pytest.CaptureFixture[str]
) -> None:
    """Every provider serves the model that the reference does."""
    # Imported here because every check collects this file.
    from llmconform.harness.fidelity.plan import fidelity_plan
    from llmconform.harness.fidelity.runner import run_fidelity
    from llmconform.harness.fidelity.store import read_results
    from llmconform.reports.terminal.fidelity import FidelityDisplay, dry_run_text
    from llmconform.reports.text.escaping import printable

    options = pytestconfig.option
    plan = fidelity_plan(options)
    with capsys.disabled():
        print()
        if options.dry_run:
            print(dry_run_text(plan, targets))
            return
        display = FidelityDisplay(plan)
        _, stopped = run_fidelity(targets, plan, lambda: run, display.show, wait=options.wait)
        display.clear()
    if stopped:
        raise stopped
    results = read_results(run.as_finished())
    if unmet := [f"{result.info.name}: {result.grade}" for result in results if result.reasons]:
        pytest.fail(printable("\n".join(unmet)), pytrace=False)
