"""`llmconform show`: prints a run's summary, or one rule, case or exchange of it."""

import argparse
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from llmconform.providers.core.errors import SetupError, suggestion

if TYPE_CHECKING:
    from llmconform.harness.results import CaseResult
    from llmconform.harness.store.run import Run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run, or a folder of runs for its latest")
    parser.add_argument(
        "name", nargs="?", metavar="ID", help="a rule that broke, a case or an exchange"
    )
    parser.add_argument("--provider", metavar="LABEL", help="with an ID, only for this provider")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.recovery import open_latest
    from llmconform.reports.finish_run import conclusion_of

    opened = open_latest(options.folder)
    if not options.name:
        text, document, status, *_ = conclusion_of(opened)
        print(document if options.json else text.lstrip())
        return status
    if options.json:
        raise SetupError("--json prints the whole summary, and takes no ID.")
    labels = [info.name for info in opened.manifest.targets]
    if options.provider not in (None, *labels):
        known = ", ".join(labels)
        raise SetupError(f"{opened.path} has no provider {options.provider!r}. It has {known}.")
    results = [one for one in opened.results() if options.provider in (None, one.target)]
    parts = ["\n".join(part) for part in _parts(opened, results, options.provider, options.name)]
    if not parts:
        rules = [finding.rule for result in results for finding in result.findings]
        hint = suggestion(options.name, dict.fromkeys([*rules, *(one.case for one in results)]))
        raise SetupError(
            f"{opened.path} has no broken rule, case or exchange {options.name!r}.{hint}"
        )
    print(*parts, sep="\n\n")
    return 0


def _parts(
    run: "Run", results: "list[CaseResult]", provider: str | None, name: str
) -> Iterator[Iterable[str]]:
    """Yields the lines for each rule, case or exchange of that name, a provider at a time."""
    from llmconform.harness.waivers import case_matches
    from llmconform.reports.model.providers import join_by_label, read_sources
    from llmconform.reports.terminal.show import case_lines, exchange_lines, rule_lines

    # A summary reads the evidence of every finding, and only a rule needs one.
    is_rule = any(finding.rule == name for result in results for finding in result.findings)
    reports = join_by_label(read_sources([run])) if is_rule else []
    for info in (one for one in run.manifest.targets if provider in (None, one.name)):
        for report in (one for one in reports if one.info == info):
            yield from (
                rule_lines(report, one) for one in report.summary.broken if one.rule == name
            )
        own = [result for result in results if result.target == info.name]
        yield from (case_lines(run, one) for one in own if case_matches(name, one.case))
        if not is_rule and (exchange := run.find_exchange(name, info.name)):
            found = [f for result in own for f in result.findings if f.exchange == name]
            yield exchange_lines(info, exchange, found)
