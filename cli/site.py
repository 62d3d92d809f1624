"""`llmconform site`: builds a static site of many runs, for GitHub Pages or any file server."""

import argparse
from pathlib import Path

from llmconform.cli.report import add_run_arguments, runs_from
from llmconform.harness.wording import plural
from llmconform.reports.model.escaping import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the site's folder")


def run(options: argparse.Namespace) -> int:
    from llmconform.reports.html.site import earlier_labels, write_site

    runs = runs_from(options, earlier_labels(options.out))
    print(printable(f"Site of {plural(len(runs), 'run')}: {write_site(runs, options.out)}"))
    return 0
