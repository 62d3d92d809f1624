"""The colours, the status line, the tables and the estimates that commands print."""

import os
import shutil
import sys
from collections.abc import Sequence

from llmconform.harness.results import Level, Outcome
from llmconform.harness.verdict.reasons import Verdict

# ANSI codes
RED = "31"
GREEN = "32"
YELLOW = "33"
BOLD = "1"
DIM = "2"
# By outcome, level, verdict or tone. Anything else is dim.
COLOURS: dict[str, str] = {
    Outcome.PASS: GREEN,
    Outcome.WARN: YELLOW,  # which is also the tone "warn"
    Outcome.FAIL: RED,
    Outcome.ERROR: RED,
    Level.MUST: RED,
    Level.SHOULD: YELLOW,
    Verdict.PASSED: GREEN,
    Verdict.FAILED: RED,
    Verdict.INCOMPLETE: YELLOW,
    "good": GREEN,
    "bad": RED,
    "unknown": YELLOW,
}
CLEAR_LINE = "\r\x1b[K"


def paint(text: str, colour: str) -> str:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{colour}m{text}\x1b[0m" if coloured else text


def paint_as(kind: str, text: str) -> str:
    """Returns `text` in the colour of an outcome, a level, a verdict or a tone."""
    return paint(text, COLOURS.get(kind, DIM))


class LiveLine:
    """A status line that the next one replaces on a terminal. In a log, every line stays."""

    def __init__(self) -> None:
        self.on_terminal = sys.stdout.isatty()

    def fit(self, text: str, *, beside: int = 0) -> str:
        """Returns `text` cut so that it does not wrap, with `beside` columns left for the rest."""
        if not self.on_terminal:
            return text
        return text[: max(20, shutil.get_terminal_size().columns - 1 - beside)]

    def update(self, text: str) -> None:
        self.clear()
        print(text, end="" if self.on_terminal else "\n", flush=True)

    def keep(self, text: str) -> None:
        self.clear()
        print(text, flush=True)

    def clear(self) -> None:
        if self.on_terminal:
            print(CLEAR_LINE, end="")


def token_estimate(tokens_in: float, tokens_out: float) -> str:
    return f"about {tokens_in:,.0f} input tokens and up to {tokens_out:,.0f} output tokens"


def aligned(rows: Sequence[Sequence[str]], *, left: int = 1, indent: str = "  ") -> list[str]:
    """Returns a table's lines. The first `left` columns align left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]
        lines.append((indent + "  ".join(cells)).rstrip())
    return lines
