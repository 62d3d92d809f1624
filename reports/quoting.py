"""Keeps a provider's words as text in Markdown and XML."""

import re

from llmconform.reports.text import one_line, printable


def code(text: str) -> str:
    """A Markdown code span, in which nothing becomes a link, a mention, an image or HTML."""
    text = one_line(text)
    fence = _fence(text, shortest=1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def code_block(text: str, language: str = "text") -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def xml_safe(text: str) -> str:
    """XML cannot hold most control characters, even as references, nor these two."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
