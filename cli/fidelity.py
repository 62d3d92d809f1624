"""`llmconform fidelity`: records a reference, or compares providers with one."""

import argparse

from llmconform.cli.output import print_error
from llmconform.harness.config.option_types import count, several
from llmconform.harness.config.options import add_run_options
from llmconform.harness.fidelity.options import CONCURRENCY, add_fidelity_options
from llmconform.providers.core.errors import SetupError


def configure(parser: argparse.ArgumentParser) -> None:
    def add_shared(name: str, **details: object) -> None:
        hidden = {"help": argparse.SUPPRESS} if name == "--baseline" else {}
        parser.add_argument(name, **(details | hidden))  # type: ignore[arg-type]

    add_run_options(add_shared)
    add = parser.add_argument_group("fidelity").add_argument
    add_fidelity_options(add)
    add("--prompts", metavar="FILE", help="record your own prompts, from JSONL, JSON, CSV or text")
    add("--prompt-field", metavar="NAME", help="the column or key of FILE that holds the prompt")
    add(
        "--concurrency",
        type=several(count),
        metavar="N",
        help=f"requests in flight (default: {CONCURRENCY})",
    )


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.config.targets import targets_from
    from llmconform.harness.fidelity.plan import fidelity_plan
    from llmconform.harness.fidelity.runner import run_fidelity
    from llmconform.harness.fidelity.store import FIDELITY
    from llmconform.harness.lifecycle.end_run import end_run
    from llmconform.harness.store.run import Manifest, Run
    from llmconform.reports.finish_run import close_run
    from llmconform.reports.output_files import check_extra_outputs
    from llmconform.reports.terminal.fidelity import FidelityDisplay, dry_run_text

    targets, plan = targets_from(options), fidelity_plan(options)
    if options.dry_run:
        print(dry_run_text(plan, targets))
        return 0
    Run.check_unused(options.out)
    check_extra_outputs(options.junit, options.markdown)

    def open_run() -> Run:
        return Run.create(options.out, Manifest(FIDELITY, [], options.seed))

    display = FidelityDisplay(plan)
    folder, stopped = run_fidelity(targets, plan, open_run, display.show, wait=options.wait)
    display.clear()
    end_run(folder, whole=not stopped)
    text, status = close_run(folder, junit=options.junit, markdown=options.markdown)
    print(text)
    if isinstance(stopped, SetupError):
        print_error(stopped)
    return status
