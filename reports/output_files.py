"""Writes a report to a path that the user named, replacing only an earlier report of its kind."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llmconform.harness.files import reporting_os_errors, write_file
from llmconform.providers.core.errors import SetupError

HEAD_BYTES = 2**14  # enough to recognise a report of ours


class OutputKind(NamedTuple):
    """A kind of report, and the pattern that its files begin with."""

    name: str
    beginning: re.Pattern[bytes]


HTML = OutputKind(
    "an HTML report", re.compile(rb"\s*<!doctype html>.*\xc2\xb7 llmconform</title>", re.DOTALL)
)
JUNIT = OutputKind("JUnit XML", re.compile(rb'<\?xml[^>]*>\s*<testsuites name="llmconform"'))
# The heading alone could begin anybody's notes.
MARKDOWN = OutputKind(
    "a Markdown summary",
    re.compile(
        rb"## llmconform\s+"
        rb"(<!-- Made by llmconform|\| Provider \||### Fidelity of |\S+ \*\*.*the baseline)"
    ),
)


def check_replaceable(path: str | Path | None, kind: OutputKind) -> None:
    """Raises SetupError if writing to `path` would destroy anything but a report of this kind."""
    if not path or _is_stdout(path):
        return
    if Path(path).is_dir():
        raise SetupError(f"Cannot write {path}: it is a folder.")
    if not Path(path).is_file():
        return
    with reporting_os_errors(f"read {path}"), Path(path).open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head and not kind.beginning.match(head):
        raise SetupError(
            f"{path} is not {kind.name} by llmconform, so it is not replaced. "
            "Name another file, or delete that one."
        )


def check_extra_outputs(junit: str | None, markdown: str | None) -> None:
    """Checks the paths of `--junit` and `--markdown`, before a run spends any time."""
    check_replaceable(junit, JUNIT)
    check_replaceable(markdown, MARKDOWN)


def write_output(path: str | Path, kind: OutputKind, content: str) -> None:
    check_replaceable(path, kind)
    if _is_stdout(path):  # which may be a log file that already holds the run's progress
        print(content, end="", file=sys.__stdout__, flush=True)
    else:
        write_file(path, content)


def _is_stdout(path: str | Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(Path(path).stat(), os.fstat(1))
    return False
