"""`llmconform check`: runs the cases."""

import argparse

from llmconform.cli.suites import add_case_paths, run_pytest
from llmconform.harness.config.options import NO_PROVIDER, add_check_options
from llmconform.providers.core.errors import SetupError


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_paths(parser)
    add_check_options(parser.add_argument)
    parser.add_argument("--strict", action="store_true", help="also fail on SHOULD rules")
    parser.add_argument(
        "--verbose", action="store_true", dest="each_case", help="print a line for every case"
    )


def run(options: argparse.Namespace) -> int:
    if not options.provider:
        raise SetupError(NO_PROVIDER)
    return run_pytest(options)
