"""Renders the files in templates/. Every value is escaped, whatever the format."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from llmconform.harness.results import Level, Outcome
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.harness.wording import in_words, number, plural, slug
from llmconform.reports.model.features import topics
from llmconform.reports.model.findings import finding_anchor
from llmconform.reports.model.speed import flaw
from llmconform.reports.text.escaping import printable

TEMPLATES = Path(__file__).with_name("templates")
TONES = {
    Outcome.PASS: "good",
    Outcome.WARN: "warn",
    Outcome.FAIL: "bad",
    Outcome.WAIVED: "note",
    Outcome.UNSUPPORTED: "quiet",
    Outcome.INCONCLUSIVE: "unknown",
    Outcome.ERROR: "unknown",
    Level.MUST: "bad",
    Level.SHOULD: "warn",
    Level.MODEL: "note",
    Level.INFO: "quiet",
}
MERE_CONTAINERS = ("bench", "loads", "workloads")  # keys of the settings that tell a reader nothing


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def asset(name: str) -> Markup:
    return Markup((TEMPLATES / name).read_text(encoding="utf-8"))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # a template is compiled for one use, so that would not pay
    )
    environment.filters.update(
        breakable=_breakable,
        flattened=_flattened,
        flaw=flaw,
        in_words=in_words,
        number=number,
        plural=plural,
        prose=_prose,
        slug=slug,
        tone=TONES.get,
        topics=topics,
    )
    environment.globals.update(
        finding_anchor=finding_anchor, baseline_verdicts=BASELINE_VERDICTS, Outcome=Outcome
    )
    return environment


def _visible(value: object) -> object:
    """Spells out the characters that would hide or reorder a provider's words."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _breakable(label: str) -> Markup:
    """A label too long for its cell breaks before its API, and not within a word."""
    return Markup("<wbr>+").join(printable(label).split("+"))


def _prose(text: str) -> Markup:
    """Our own sentences, with `code` in backticks."""
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else escape(part)
        for place, part in enumerate(printable(text).split("`"))
    )


def _flattened(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The settings that are set, each with its distinct values, however deep they lie."""
    found = defaultdict(list)
    for name, value in _leaves("", settings):
        found[name.replace("_", " ").strip()].append(str(value))
    return [(name, ", ".join(dict.fromkeys(values))) for name, values in found.items()]


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, tuple):  # a range, which a stored run has as a list
        yield from _leaves(name, list(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(name if key in MERE_CONTAINERS else f"{name} {key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    elif value:
        yield name, value
