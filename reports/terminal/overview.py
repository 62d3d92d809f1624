"""Prints each server's verdict and overview. They come last, where a reader looks first."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from llmconform.harness.wording import plural
from llmconform.reports.model.escaping import one_line, unquoted
from llmconform.reports.model.overview import Server, comparisons
from llmconform.reports.terminal.screen import BOLD, paint, paint_as

WIDEST = 110  # columns, beyond which a sentence is hard to read


def overview_text(servers: Sequence[Server]) -> str:
    lines = [line for server in servers for line in ["", *_server_lines(server)]]
    for paragraph in comparisons(servers):
        lines += ["", _wrapped(paragraph, indent="")]
    return "\n".join(lines)


def _server_lines(server: Server) -> Iterator[str]:
    models = [model for model in server.models if model not in server.name]
    title = one_line(f"{server.name} ({', '.join(models)})" if models else server.name)
    yield f"{paint(title, BOLD)}: {paint_as(server.verdict, server.verdict.upper())}"
    yield from (f"  Deployment: {one_line(text)}" for text in server.deployments)
    yield from map(_wrapped, [server.headline, *server.problems])
    for number, fault in enumerate(server.worst_faults, 1):
        yield _wrapped(f"{number}. {fault.title}. {fault.detail}")
    if more := len(server.faults[len(server.worst_faults) :]):
        yield f"  {plural(more, 'more fault')} {'is' if more == 1 else 'are'} listed above."
    for label, text, *_ in [*server.statements, *server.api_statements]:
        yield _wrapped(f"{label}: {text}")


def _wrapped(sentences: str, indent: str = "  ") -> str:
    """Wraps sentences for a terminal. A log keeps them on one line, to be searched."""
    text = one_line(unquoted(sentences))
    if not sys.stdout.isatty():
        return indent + text
    width = min(WIDEST, shutil.get_terminal_size().columns)
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=f"{indent}   ", break_on_hyphens=False
    )
