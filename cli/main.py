"""Dispatches to a command, importing only that one so that `--help` is instant.

A command is a module with `configure(parser)` and `run(options) -> int`.
"""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from llmconform.cli.output import SafeOutput
from llmconform.harness.garbage import few_collections
from llmconform.harness.signals import on_stop
from llmconform.providers.config.credentials import mask_typed_keys, masked_argument
from llmconform.providers.core.errors import SetupError
from llmconform.reports.model.escaping import print_error

COMMANDS = {
    "check": "run the conformance suites against providers",
    "cases": "list the cases",
    "puppet": "build a tiny model that says what a check dictates, from a chat template",
    "bench": "measure latency and throughput under load",
    "show": "show a run, or one finding, case or exchange of it",
    "fidelity": "record a reference, or tell whether providers serve the same model",
    "judge": "judge recorded exchanges or run folders, offline",
    "report": "write one HTML report of one or more runs",
    "site": "build a static site with history and badges",
    "compare": "compare a run with a baseline, and fail on a regression",
    "waive": "write waivers for the rules that a run broke",
    "serve": "serve any provider as an endpoint, or judge an application's traffic",
    "calibrate": "measure this machine's timing error",
    "providers": "list the providers and which keys are set",
    "rules": "list the rules, or explain one",
}
UNFINISHED_HEADER = re.compile(r"[^:]*(:\s*(bearer|basic|key|token)?\s*)?", re.IGNORECASE)
# These keep what they parse, which Python's collector would search again and again.
READS_RUNS = ("show", "report", "site", "compare", "waive")
PARSED_OBJECTS = 200_000


class CommandParser(argparse.ArgumentParser):
    """An argument parser whose errors do not quote what was typed, which may be a key."""

    _typed: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._typed = list(args)
        for option, header, word in zip(args, args[1:], args[2:], strict=False):
            is_header = len(option) > len("--he") and "--header".startswith(option)
            if is_header and UNFINISHED_HEADER.fullmatch(header) and not word.startswith("-"):
                self.error("put the whole header in quotes, as in --header 'NAME: VALUE'")
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, unknown = self.parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(map(masked_argument, unknown))}")
        return options

    def error(self, message: str) -> NoReturn:
        super().error(mask_typed_keys(message, self._typed))


def main(argv: Sequence[str] | None = None) -> int:
    out, err = SafeOutput(sys.stdout), SafeOutput(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        status = _run(list(sys.argv[1:] if argv is None else argv))
        out.flush()
        if out.failure and not isinstance(out.failure, BrokenPipeError):  # as after `| head`
            print_error(f"Some output was lost: {out.failure.strerror}.")
    return status or (2 if out.failure else 0)


def _run(arguments: list[str]) -> int:
    parser = CommandParser(
        prog="llmconform", description="Find what works on an LLM server, and how fast it is."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('llmconform')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            command = import_module(f"llmconform.cli.{name}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    # A cancelled CI job gets SIGTERM, and should keep its results as Ctrl-C does.
    on_stop(_interrupt)
    try:
        with few_collections(PARSED_OBJECTS) if arguments[0] in READS_RUNS else nullcontext():
            return int(options.run(options))
    except SetupError as error:
        print_error(error)
        return 2
    except KeyboardInterrupt:
        print_error("interrupted")
        return 2


def _interrupt(*_: object) -> NoReturn:
    """Raises KeyboardInterrupt, and silences the tracebacks of half-built loops and tasks."""
    sys.unraisablehook = lambda _: None
    warnings.showwarning = lambda *_, **__: None
    logging.getLogger("asyncio").disabled = True
    raise KeyboardInterrupt
