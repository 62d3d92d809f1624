"""The life of a run, which is the same whether a command or pytest starts it.

1. The options are read into a plan. A dry run prints its estimate, and goes no further.
2. `check_paths` refuses a bad `--out`, `--baseline` or output file before any time is spent.
3. The folder is created once every provider has answered, so that a mistake leaves none.
4. The cases, a benchmark or a fidelity run fill it with rows.
5. `finish_run` stores all that the verdict rests on, and then writes the reports.

Imports are late so that a benchmark has nothing needless in memory beside its streams.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict

from llmconform.harness.config.targets import Target, targets_from
from llmconform.harness.recovery import open_run
from llmconform.harness.store.run import BASELINE_TABLE, Manifest, Run
from llmconform.providers.core.errors import SetupError
from llmconform.reports.model.escaping import print_error
from llmconform.reports.output_files import check_extra_outputs

Filled = tuple[Run, KeyboardInterrupt | SetupError | None]  # the run, and what cut it short
Fill = Callable[[Callable[[], Run]], Filled]  # takes the function that creates the folder
Prepare = Callable[[Namespace, list[Target]], Fill | None]  # gives None after a dry run


def run_command(options: Namespace, manifest: Manifest, prepare: Prepare) -> int:
    """Takes a run through all five steps without pytest, and returns the exit status."""
    if not (fill := prepare(options, targets_from(options))):
        return 0
    check_paths(options)
    run, stopped = fill(lambda: Run.create(options.out, manifest))
    text, status = finish_run(run, options, whole=not stopped)
    print(text)
    if isinstance(stopped, SetupError):
        print_error(stopped)
    return status


def fill_in_test(options: Namespace, targets: list[Target], run: Run, prepare: Prepare) -> bool:
    """Fills a run that the pytest plugin creates and finishes. Returns False for a dry run."""
    print()
    if not (fill := prepare(options, targets)):
        return False
    _, stopped = fill(lambda: run)
    if stopped:
        raise stopped
    return True


def check_paths(options: Namespace) -> None:
    if not options.dry_run:  # a dry run of the cases has a scratch folder
        Run.check_unused(options.out)
    check_extra_outputs(options.junit, options.markdown)
    if options.baseline:
        Run.open(options.baseline)


def prepare_benchmark(options: Namespace, targets: list[Target]) -> Fill | None:
    """Plans a benchmark. Returns the function that runs it, and prints its progress and stages."""
    from llmconform.harness.bench.planning import plan_from
    from llmconform.harness.bench.runner import run_benchmark
    from llmconform.harness.store.stages import stage_rows
    from llmconform.reports.terminal.bench import BenchDisplay, dry_run_text, stages_text

    labels = [target.label for target in targets]
    plan = plan_from(options, labels)
    if options.dry_run:
        print(dry_run_text(plan, labels))
        return None

    def fill(create: Callable[[], Run]) -> Filled:
        run, stopped = run_benchmark(targets, plan, create, BenchDisplay(), wait=options.wait)
        print(stages_text(stage_rows(run)))
        return run, stopped

    return fill


def prepare_fidelity(options: Namespace, targets: list[Target]) -> Fill | None:
    """Plans a fidelity run. Returns the function that runs it, and prints its progress."""
    from llmconform.harness.fidelity.plan import fidelity_plan
    from llmconform.harness.fidelity.runner import run_fidelity
    from llmconform.reports.terminal.fidelity import FidelityDisplay, dry_run_text

    plan = fidelity_plan(options)
    if options.dry_run:
        print(dry_run_text(plan, targets))
        return None

    def fill(create: Callable[[], Run]) -> Filled:
        display = FidelityDisplay(plan)
        filled = run_fidelity(targets, plan, create, display.show, wait=options.wait)
        display.clear()
        return filled

    return fill


def finish_run(run: Run, options: Namespace, *, whole: bool) -> tuple[str, int]:
    """Ends a run and writes its reports. Returns the text to print and the exit status."""
    end_run(run, whole=whole, baseline=options.baseline)
    from llmconform.reports.finish_run import close_run

    return close_run(run, junit=options.junit, markdown=options.markdown)


def end_run(run: Run, *, whole: bool, baseline: str | None = None) -> None:
    """Stores the comparison with `baseline`, and marks the run finished if it is `whole`.

    The mark is saved last, so a run whose comparison could not be made stays partial.
    """
    if baseline:
        from llmconform.harness.verdict.compare import compare
        from llmconform.harness.verdict.compare_sections import results_by_target

        earlier = open_run(baseline)
        comparison = compare(earlier, run.as_finished() if whole else run)
        labels = [info.name for info in run.manifest.targets]
        results = results_by_target(comparison, labels, earlier.manifest.started)
        run.append(BASELINE_TABLE, *map(asdict, results))
    if whole:
        run.finish()
