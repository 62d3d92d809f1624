"""`llmconform cases`: lists the cases that a check would run."""

import argparse
import json
from typing import TYPE_CHECKING

from llmconform.cli.check import add_case_paths, run_pytest
from llmconform.harness.config.options import DEFAULT_EXAMPLES, add_selection_options
from llmconform.providers.core.errors import SetupError
from llmconform.reports.model.escaping import one_line

if TYPE_CHECKING:
    from llmconform.suites.driver.selection import Case


def configure(parser: argparse.ArgumentParser) -> None:
    add_case_paths(parser)
    add_selection_options(parser.add_argument)
    parser.add_argument("--json", action="store_true", help="print one JSON object a case")
    parser.set_defaults(seed=0, examples=DEFAULT_EXAMPLES, api=[])


def run(options: argparse.Namespace) -> int:
    from llmconform.reports.terminal.screen import aligned
    from llmconform.suites.driver.plan import apply_rerun
    from llmconform.suites.driver.selection import select

    apply_rerun(options)
    every = _collected(options)
    chosen = select(every, options)
    cases = [case for case in every if case.id in chosen]
    if options.json:
        lines = [json.dumps(_fields(case)) for case in cases]
    else:
        rows = [[one_line(case.id), one_line(case.title)] for case in cases]
        lines = aligned(rows, left=2, indent="")
    print(*lines, sep="\n")
    return 0


def _collected(options: argparse.Namespace) -> "list[Case]":
    from llmconform.suites.driver.selection import CaseLister

    lister = CaseLister()
    run_pytest(options, "--collect-only", plugins=[lister])
    if lister.problem:
        raise SetupError(lister.problem)
    return lister.cases


def _fields(case: "Case") -> dict[str, object]:
    shown = {"id": case.id, "title": case.title, "features": case.features}
    return shown | {"apis": case.dialects, "quick": case.quick}
