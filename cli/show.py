"""`llmconform show`: prints a run's summary, or one rule, case or exchange of it."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from llmconform.providers.core.errors import SetupError, suggestion

if TYPE_CHECKING:
    from llmconform.harness.store.run import Run
    from llmconform.harness.verdict.summary import TargetSummary


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run, or a folder of runs for its latest")
    parser.add_argument(
        "name", nargs="?", metavar="ID", help="a rule that broke, a case or an exchange"
    )
    parser.add_argument("--provider", metavar="LABEL", help="with an ID, only for this provider")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.recovery import open_latest
    from llmconform.harness.verdict.summary import summarise
    from llmconform.reports.finish_run import conclusion_of

    opened = open_latest(options.folder)
    if not options.name:
        text, document, status = conclusion_of(opened)
        print(document if options.json else text.lstrip())
        return status
    if options.json:
        raise SetupError("--json prints the whole summary, and takes no ID.")
    every = summarise(opened).targets
    targets = [one for one in every if options.provider in (None, one.info.name)]
    if not targets:
        labels = ", ".join(one.info.name for one in every)
        raise SetupError(f"{opened.path} has no provider {options.provider!r}. It has {labels}.")
    parts = ["\n".join(part) for one in targets for part in _parts(opened, one, options.name)]
    if not parts:
        known = [name for one in targets for name in _names(one)]
        hint = suggestion(options.name, known)
        raise SetupError(
            f"{opened.path} has no broken rule, case or exchange {options.name!r}.{hint}"
        )
    print(*parts, sep="\n\n")
    return 0


def _parts(run: "Run", target: "TargetSummary", name: str) -> Iterator[Iterable[str]]:
    from llmconform.harness.waivers import case_matches
    from llmconform.reports.terminal.show import case_lines, exchange_lines, rule_lines

    yield from (rule_lines(run, target, one) for one in target.broken if one.rule == name)
    yield from (case_lines(run, one) for one in target.results if case_matches(name, one.case))
    if any(
        row["id"] == name and row["target"] == target.info.name for row in run.rows("exchanges")
    ):
        found = [f for result in target.results for f in result.findings if f.exchange == name]
        yield exchange_lines(target.info, run.exchanges[name], found)


def _names(target: "TargetSummary") -> list[str]:
    return [*(broken.rule for broken in target.broken), *(one.case for one in target.results)]
