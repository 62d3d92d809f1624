"""Ends a run, so that its folder holds everything that its verdict rests on."""

from dataclasses import asdict

from llmconform.harness.lifecycle.open_run import open_run
from llmconform.harness.store.baseline import BASELINE_TABLE
from llmconform.harness.store.run import Run


def end_run(run: Run, *, whole: bool, baseline: str | None = None) -> None:
    """Stores the comparison with `baseline`, and marks the run finished if it is `whole`.

    The mark is saved last, so a run whose comparison could not be made stays partial.
    """
    if baseline:
        from llmconform.harness.compare.gate import compare
        from llmconform.harness.compare.sections import results_by_target

        earlier = open_run(baseline)
        comparison = compare(earlier, run.as_finished() if whole else run)
        labels = [info.name for info in run.manifest.targets]
        results = results_by_target(comparison, labels, earlier.manifest.started)
        run.append(BASELINE_TABLE, *map(asdict, results))
    if whole:
        run.finish()
