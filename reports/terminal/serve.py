"""What `llmconform serve --out` prints while it runs."""

import math
import time

from llmconform.harness.results import Finding, Level
from llmconform.reports.terminal.check import finding_lines
from llmconform.reports.text.escaping import one_line


def show_finding(case: str, finding: Finding) -> None:
    """A rule's first breach in full, and then a line at 10, 100 and so on."""
    if (
        finding.level not in (Level.MUST, Level.SHOULD)
        or not math.log10(finding.count).is_integer()
    ):
        return
    if finding.count == 1:
        first, *notes = finding_lines(finding)
        _say("\n".join([f"{case} {first}", *notes, f"  Exchange: {finding.exchange}"]))
    else:
        _say(f"{case} {finding.level.upper()} {finding.rule}: {finding.count:,} times so far")


def show_trouble(message: str) -> None:
    _say(one_line(message))


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)
