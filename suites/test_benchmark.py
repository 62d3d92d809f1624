"""The load test, which runs with `pytest suites -m benchmark` and takes `bench`'s options."""

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import stage_rows


@pytest.mark.benchmark
def test_load(
    targets: list[Target], run: Run, pytestconfig: pytest.Config, capsys: pytest.CaptureFixture[str]
) -> None:
    """Every reply under load obeys the rules."""
    # Imported here because every check collects this file.
    from llmconform.harness.bench.planning import plan_from
    from llmconform.harness.bench.runner import run_benchmark
    from llmconform.harness.verdict.summary import summarise
    from llmconform.reports.terminal.bench import BenchDisplay, dry_run_text, stages_text
    from llmconform.reports.text.escaping import printable

    options, labels = pytestconfig.option, [target.label for target in targets]
    plan = plan_from(options, labels)
    with capsys.disabled():
        print()
        if options.dry_run:
            print(dry_run_text(plan, labels))
            return
        _, stopped = run_benchmark(targets, plan, lambda: run, BenchDisplay(), wait=options.wait)
        if stopped:
            raise stopped
        print(stages_text(stage_rows(run), plan.settings()))
    summaries = summarise(run.as_finished()).targets
    if reasons := [f"{one.info.name}: {why.sentence}" for one in summaries for why in one.reasons]:
        pytest.fail(printable("\n".join(reasons)), pytrace=False)
