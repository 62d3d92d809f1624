"""SVG badges for a README."""

from llmconform.providers.apis import DIALECTS
from llmconform.reports.html.templating import render
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.text.escaping import xml_safe

COLOURS = {"good": "#1a7f45", "warn": "#946000", "bad": "#c22f26"}
NEUTRAL = "#2f62c9"
UNDECIDED = "#6b7280"
CHARACTER_WIDTH, PADDING = 6.4, 7  # the text is fitted to this width, whatever the font


def badges(subject: ProviderReport) -> dict[str, str]:
    """By name. A run that was not whole never shows a bare percentage."""
    subject = subject.without_benchmarks
    word, tone = subject.standing
    api = DIALECTS[subject.info.dialect].short_title
    made = {"verdict": _badge(subject, api, word.lower(), COLOURS.get(tone, UNDECIDED))}
    for name, share in {"conformance": subject.conformance, "coverage": subject.coverage}.items():
        if share.whole:
            caveat = " of a selection" if subject.is_selection else ""
            caveat = " so far" if subject.summary.partial else caveat
            made[name] = _badge(subject, name, f"{share.percent}%{caveat}", NEUTRAL)
    return made


def _badge(subject: ProviderReport, label: str, value: str, colour: str) -> str:
    left, right = (round(len(text) * CHARACTER_WIDTH) + 2 * PADDING for text in (label, value))
    return render(
        "badge.svg",
        title=f"{xml_safe(subject.name)}, {label}: {value}",
        halves=[(label, 0, left, "#454b54"), (value, left, right, colour)],
        width=left + right,
        padding=PADDING,
    )
