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
    from llmconform.harness.fidelity.scores import Grade
    from llmconform.harness.fidelity.store import read_results
    from llmconform.reports.terminal.fidelity import FidelityDisplay, dry_run_text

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
    grades = {result.info.name: result.grade_of_scores for result in read_results(run)}
    if differing := [name for name, grade in grades.items() if grade is Grade.DIFFERS]:
        pytest.fail(f"Differs: {', '.join(differing)}.", pytrace=False)
    if undecided := [name for name, grade in grades.items() if grade is Grade.UNKNOWN]:
        pytest.skip(f"Can't tell: {', '.join(undecided)}.")
