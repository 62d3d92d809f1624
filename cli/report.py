"""`llmconform report`: one file from one or more runs."""

import argparse
import sys
from pathlib import Path

from llmconform.cli.runs import add_run_arguments, runs_from
from llmconform.providers.errors import SetupError
from llmconform.reports.escaping import one_line, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="an .html file, or .md for a Markdown summary (default: report.html)",
    )


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.files import write_file
    from llmconform.reports.html.page import report_html
    from llmconform.reports.markdown import subjects_markdown
    from llmconform.reports.model.providers import join, read_sources

    suffix = options.out.suffix.lower()
    if suffix not in (".html", ".htm", ".md"):  # a slip must not overwrite a run's own files
        raise SetupError(f"--out needs a name that ends in .html or .md, not {options.out}.")
    subjects = join(read_sources(runs_from(options)))
    for subject in subjects:
        if len(subject.current) < len(subject.sources):
            note = f"A later run of {subject.name} replaces an earlier one."
            print(one_line(f"{note} To see both, name them: old=RUN new=RUN."), file=sys.stderr)
    write_file(
        options.out, subjects_markdown(subjects) if suffix == ".md" else report_html(subjects)
    )
    print(printable(f"Report: {options.out}"))
    return 0
