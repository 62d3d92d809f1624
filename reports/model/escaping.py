"""Keeps a provider's words as text in a terminal, in Markdown and in XML."""

import os
import re
import sys
from collections.abc import Sequence

# Control characters, the marks that reorder a line, and halves of surrogate pairs.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def code(text: str) -> str:
    """Returns a Markdown code span, where nothing becomes a link, mention, image or HTML."""
    text = one_line(text)
    fence = _fence(text, shortest=1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def quoted(text: str) -> str:
    """Returns words from outside in backticks, for a sentence that every format will show.

    Markdown keeps them inert, a page sets them as code, and a terminal drops the backticks.
    """
    return f"`{one_line(text).replace('`', chr(39)) or ' '}`"


def quoted_if_odd(text: str) -> str:
    """Returns a stored sentence as it is, unless it has a character that a format could obey."""
    return text if re.fullmatch(r"[a-zA-Z0-9 ,.;:%'()-]*", text) else quoted(text)


def unquoted(sentence: str) -> str:
    return sentence.replace("`", "")


def code_block(text: str, language: str = "text") -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def markdown_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(_table_cell, line))} |" for line in lines)


def _table_cell(text: str) -> str:
    """Escapes each bar, which ends a cell even inside code, and the backslashes before it."""
    return re.sub(r"(\\*)\|", lambda match: f"{match[1] * 2}\\|", text)


def xml_safe(text: str) -> str:
    """Returns `text` without the characters that XML cannot hold, even as references."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def printable(text: str) -> str:
    """Returns `text` with everything that a terminal would obey spelled out as an escape."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Joins the lines of a text. Runs of spaces stay, since they may be what a finding is about."""
    return printable(re.sub(r"\s+", lambda run: " " if run[0].strip(" ") else run[0], text).strip())


def for_log(text: str) -> str:
    """Returns `text` so that GitHub's runner, if there is one, takes none of it for a command.

    The escapes are JSON's, so a curl line or JSON output keeps its meaning.
    """
    if not os.environ.get("GITHUB_ACTIONS"):
        return text
    return re.sub(r"(?m)^([ \t]*:):", r"\1\\u003a", text).replace("##[", "##\\u005b")


def print_error(problem: object) -> None:
    print(for_log(f"llmconform: {one_line(str(problem))}"), file=sys.stderr)
