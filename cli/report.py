"""`llmconform report`: writes one report of one or more runs."""

import argparse
import sys
from pathlib import Path

from llmconform.cli.runs import add_run_arguments, runs_from
from llmconform.providers.core.errors import SetupError
from llmconform.reports.text.escaping import one_line, printable

HOW_TO_SEE_BOTH = "To see both, name them: old=RUN new=RUN."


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
    from llmconform.harness.fidelity.store import FIDELITY
    from llmconform.reports.html.page import report_html
    from llmconform.reports.markdown import providers_markdown
    from llmconform.reports.model.fidelity import fidelity_reports
    from llmconform.reports.model.providers import join_by_label, read_sources
    from llmconform.reports.output_files import HTML, MARKDOWN, write_output

    suffix = options.out.suffix.lower()
    if suffix not in (".html", ".htm", ".md"):
        raise SetupError(f"--out needs a name that ends in .html or .md, not {options.out}.")
    runs = runs_from(options)
    subjects, fidelity = join_by_label(read_sources(runs)), fidelity_reports(runs)
    if len(fidelity) < sum(
        len(run.manifest.targets) for run in runs if run.manifest.command == FIDELITY
    ):
        print(f"A later fidelity run replaces an earlier one. {HOW_TO_SEE_BOTH}", file=sys.stderr)
    for subject in subjects:
        if len(subject.current) < len(subject.sources):
            note = f"A later run of {subject.name} replaces an earlier one."
            print(one_line(f"{note} {HOW_TO_SEE_BOTH}"), file=sys.stderr)
    if suffix == ".md":
        write_output(options.out, MARKDOWN, providers_markdown(subjects, fidelity=fidelity))
    else:
        write_output(options.out, HTML, report_html(subjects, fidelity=fidelity))
    print(printable(f"Report: {options.out}"))
    return 0
