"""`llmconform rules`: lists the rules, or explains some."""

import argparse

from llmconform.harness.config.options import add_list
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.reports.model.escaping import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="a rule such as stream.role-once, or an area: stream"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one line of JSON a rule")
    form.add_argument("--markdown", action="store_true", help="print the reference as tables")
    add_rules_option(parser)


def add_rules_option(parser: argparse.ArgumentParser) -> None:
    about = "a Python file with rules of your own; may be repeated"
    add_list(parser.add_argument, "--rules", "FILE.py", about)


def load_user_rules(options: argparse.Namespace) -> None:
    from llmconform.harness.rules.core.registry import load_rules

    for path in options.rules:
        load_rules(path)


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.rules import RULES
    from llmconform.reports.terminal.rules import explanations, json_lines, listing, markdown

    load_user_rules(options)
    rules = [rule for rule in RULES.values() if options.id in (None, rule.id, rule.area)]
    if not rules:
        hint = suggestion(options.id, [*RULES, *(rule.area for rule in RULES.values())])
        raise SetupError(f"There is no rule {options.id!r}.{hint} `llmconform rules` lists them.")
    if options.json:
        text = json_lines(rules)
    elif options.markdown:
        text = markdown(rules)
    else:
        text = explanations(rules) if options.id else listing(rules)
    print(printable(text))
    return 0
