"""Reads the arguments that name the runs to publish, for `report` and `site`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from llmconform.providers.core.errors import SetupError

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
    from llmconform.reports.model.public import public_runs

    named = dict.fromkeys(pair for argument in options.runs for pair in _folders(argument))
    runs = [_open(folder, label) for label, folder in named]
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
    from llmconform.reports.model.public import RelabelledRun

    run = open_run(folder)
    if label and len(run.manifest.targets) != 1:
        raise SetupError(f"{folder} does not hold exactly one provider, so it cannot be {label!r}.")
    return RelabelledRun(run, {run.manifest.targets[0].name: label}) if label else run
