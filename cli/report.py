"""`llmconform report`: writes one report of one or more runs."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from llmconform.providers.core.errors import SetupError
from llmconform.reports.model.escaping import one_line, printable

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
    from llmconform.harness.store.run import FIDELITY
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


if TYPE_CHECKING:
    from llmconform.harness.store.run import Run


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="[LABEL=]RUN",
        help="a run folder or a folder of them; LABEL renames the provider of a one-provider run",
    )
    parser.add_argument(
        "--public", action="store_true", help="leave out prompts, replies, messages and addresses"
    )


def runs_from(
    options: argparse.Namespace, earlier_labels: dict[str, str] | None = None
) -> "list[Run]":
    """Opens the runs that the arguments name, relabelled and made public as they ask."""
    from llmconform.reports.model.public import public_runs
    from llmconform.reports.model.puppets import with_distinct_labels

    named = dict.fromkeys(pair for argument in options.runs for pair in _folders(argument))
    runs = with_distinct_labels([_open(folder, label) for label, folder in named])
    return public_runs(runs, earlier_labels) if options.public else runs


def _folders(argument: str) -> list[tuple[str, Path]]:
    from llmconform.harness.store.run import MANIFEST

    label, equals, rest = argument.partition("=")
    if not equals or Path(argument).exists():
        label, rest = "", argument
    path = Path(rest)
    inside = [] if (path / MANIFEST).exists() else sorted(path.glob(f"*/{MANIFEST}"))
    return [(label, folder) for folder in [file.parent for file in inside] or [path]]


def _open(folder: Path, label: str) -> "Run":
    from llmconform.harness.recovery import open_run
    from llmconform.harness.verdict.clients import provider_of
    from llmconform.reports.model.public import RelabelledRun, renamed_targets

    run = open_run(folder)
    if not label:
        return run
    if len(servers := set(map(provider_of, run.manifest.targets))) != 1:
        raise SetupError(f"{folder} does not hold exactly one provider, so it cannot be {label!r}.")
    return RelabelledRun(run, renamed_targets(run.manifest.targets, dict.fromkeys(servers, label)))
