"""The rules themselves, as `llmconform rules` and docs/rules.md show them."""

import json
import textwrap
from collections import defaultdict

from llmconform.harness.rules import RULES, Rule
from llmconform.harness.rules.core.registry import suppressors_of

WIDTH = 100  # characters
LIVE = "A case checks this, since one exchange cannot show it."


def listing(rules: list[Rule]) -> str:
    width = max(len(rule.id) for rule in rules)
    return "\n\n".join(
        "\n".join(f"{rule.id:{width}}  {rule.level.upper():6}  {rule.statement}" for rule in area)
        for area in _by_area(rules).values()
    )


def explanations(rules: list[Rule]) -> str:
    return "\n\n".join(map(_explanation, rules))


def _explanation(rule: Rule) -> str:
    causes = [str(cause) for cause in suppressors_of(rule.id) if cause.rule in RULES]
    paragraphs = [
        rule.statement,
        rule.title and f"Reported as: {rule.title}",
        rule.breaks and f"What breaks: {rule.breaks}",
        rule.evidence and f"Evidence: {rule.evidence}",
        causes and f"Not reported beside: {', '.join(causes)}",
        rule.check is None and LIVE,
    ]
    wrapper = textwrap.TextWrapper(WIDTH, "  ", "  ", break_on_hyphens=False)
    return "\n".join(
        [f"{rule.id} ({rule.level.upper()})", *(wrapper.fill(text) for text in paragraphs if text)]
    )


def json_lines(rules: list[Rule]) -> str:
    fields = ("id", "level", "title", "statement", "evidence", "breaks")
    return "\n".join(
        json.dumps({name: getattr(rule, name) for name in fields} | {"live": rule.check is None})
        for rule in rules
    )


def markdown(rules: list[Rule]) -> str:
    head = "| rule | level | reported as | statement | what breaks | evidence |\n"
    head += "|---|---|---|---|---|---|\n"
    return "\n\n".join(
        f"### {area}\n\n{head}" + "\n".join(map(_row, members))
        for area, members in _by_area(rules).items()
    )


def _row(rule: Rule) -> str:
    level = rule.level.upper() + (", live" if rule.check is None else "")
    cells = (f"`{rule.id}`", level, rule.title, rule.statement, rule.breaks, rule.evidence)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _by_area(rules: list[Rule]) -> dict[str, list[Rule]]:
    areas = defaultdict(list)
    for rule in rules:
        areas[rule.area].append(rule)
    return areas
