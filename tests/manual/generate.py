"""Writes the reference in docs/cli.md and docs/rules.md from the code. `make docs` runs it."""

import argparse
from importlib import import_module

from llmconform.cli.main import COMMANDS
from llmconform.harness.rules import RULES
from llmconform.reports.terminal.rules import markdown
from tests.support.commands import REPOSITORY

MARKER = "<!-- `make docs` writes the rest of this page. -->\n"
TAKE_A_PROVIDER = ("check", "bench", "fidelity", "serve")
TABLE_HEAD = "| option | meaning |\n|---|---|\n"


def option_rows(command):
    """Returns a row of a table for each argument of a command, as its `--help` has them."""
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"llmconform.cli.{command}").configure(parser)
    return [row_of(action) for action in parser._actions if action.help != argparse.SUPPRESS]


def row_of(action):
    choices = action.choices and "{" + ",".join(action.choices) + "}"
    value = [] if action.nargs == 0 else [action.metavar or choices or action.dest.upper()]
    cells = (f"`{' '.join([*action.option_strings, *value])}`", (action.help or "") % vars(action))
    return (
        "| "
        + " | ".join(cell.replace("|", "\\|").replace(" * ", " `*` ") for cell in cells)
        + " |\n"
    )


def commands():
    rows = {command: option_rows(command) for command in COMMANDS}
    shared = [row for row in rows["check"] if all(row in rows[one] for one in TAKE_A_PROVIDER)]
    sections = [f"## Choosing a provider\n\n{TABLE_HEAD}{''.join(shared)}"]
    for command, summary in COMMANDS.items():
        text, own = f"{summary[0].upper()}{summary[1:]}.", rows[command]
        if command in TAKE_A_PROVIDER:
            text += " It also takes the options for [choosing a provider](#choosing-a-provider)."
            own = [row for row in own if row not in shared]
        sections.append(f"## {command}\n\n{text}\n\n{TABLE_HEAD}{''.join(own)}")
    return "\n".join(sections)


def rules():
    return f"## Reference\n\n{markdown(list(RULES.values()))}\n"


REFERENCES = {"cli.md": commands, "rules.md": rules}


def current_text(name):
    """Returns a page's own opening, followed by the reference that today's code gives."""
    opening, marker, _ = (REPOSITORY / "docs" / name).read_text("utf-8").partition(MARKER)
    return f"{opening}{marker}\n{REFERENCES[name]()}"


if __name__ == "__main__":
    for name in REFERENCES:
        (REPOSITORY / "docs" / name).write_text(current_text(name), "utf-8")
