"""`llmconform fidelity`: records a reference, or compares providers with one."""

import argparse

from llmconform.harness.config.options import add_run_options, count, several
from llmconform.harness.fidelity.options import CONCURRENCY, add_fidelity_options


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
    from llmconform.harness.store.run import FIDELITY, Manifest
    from llmconform.suites.driver.lifecycle import prepare_fidelity, run_command

    return run_command(options, Manifest(FIDELITY, [], options.seed), prepare_fidelity)
