"""Reads the commands in a page of the manual, and the output that the page shows for them."""

import re
import shlex

from tests.support.commands import REPOSITORY


def blocks_in(page, language):
    text = (REPOSITORY / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(page):
    """Returns the words of each command in the page's `sh` blocks."""
    lines = [line for block in blocks_in(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def steps_in(page):
    """Returns the words of each command in the page's `console` blocks, and its output."""
    steps = re.split(r"^\$ ", "".join(blocks_in(page, "console")), flags=re.MULTILINE)[1:]
    parts = (step.partition("\n") for step in steps)
    return [(shlex.split(command), shown) for command, _, shown in parts]


def first_missing_line(shown, printed):
    """Returns the first line that was not printed in its turn. `...` stands for any text."""
    lines = iter(printed.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        if line.strip() not in ("", "...") and not any(
            re.fullmatch(pattern, one.strip()) for one in lines
        ):
            return line
    return None
