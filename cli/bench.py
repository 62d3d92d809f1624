"""`llmconform bench`: loads providers, judges every reply, and writes a run folder."""

import argparse
import atexit
import gc
from dataclasses import asdict

from llmconform.cli.output import print_error
from llmconform.harness.bench.load.garbage import few_collections
from llmconform.harness.bench.options import add_bench_options
from llmconform.harness.config.options import add_run_options
from llmconform.providers.core.errors import SetupError


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_bench_options(parser.add_argument_group("load").add_argument)
    parser.add_argument("--strict", action="store_true", help="also fail on SHOULD rules")


def run(options: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or Python would search all that is left for garbage
    with few_collections():
        return _run(options)


def _run(options: argparse.Namespace) -> int:
    from llmconform.harness.bench.planning import plan_from
    from llmconform.harness.bench.runner import run_benchmark
    from llmconform.harness.config.settings import load_settings
    from llmconform.harness.config.targets import targets_from
    from llmconform.harness.lifecycle.end_run import end_run
    from llmconform.harness.rules import RULES
    from llmconform.harness.store.run import Manifest, Run, RunSettings
    from llmconform.harness.store.stages import stage_rows
    from llmconform.reports.output_files import check_extra_outputs
    from llmconform.reports.terminal.bench import BenchDisplay, dry_run_text, stages_text

    targets = targets_from(options)
    labels = [target.label for target in targets]
    plan = plan_from(options, labels)
    if options.dry_run:
        print(dry_run_text(plan, labels))
        return 0
    Run.check_unused(options.out)
    check_extra_outputs(options.junit, options.markdown)
    if options.baseline:
        Run.open(options.baseline)
    waivers = [asdict(waiver) for waiver in load_settings(options.settings).waivers]
    settings = RunSettings(strict=options.strict, waivers=waivers)

    def open_run() -> Run:
        return Run.create(options.out, Manifest("bench", [], options.seed, settings, list(RULES)))

    folder, stopped = run_benchmark(targets, plan, open_run, BenchDisplay(), wait=options.wait)
    end_run(folder, whole=not stopped, baseline=options.baseline)
    print(stages_text(stage_rows(folder), plan.settings()))
    # Imported only now, so that it is not in memory beside the streams.
    from llmconform.reports.finish_run import close_run

    text, status = close_run(folder, junit=options.junit, markdown=options.markdown)
    print(text)
    if isinstance(stopped, SetupError):
        print_error(stopped)
    return status
