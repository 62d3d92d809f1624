"""Draws a provider's badges. They say in words what was found, and never give a percentage."""

from dataclasses import replace

from llmconform.harness.verdict.reasons import ReasonKind
from llmconform.harness.wording import in_words, plural
from llmconform.reports.html.page import render
from llmconform.reports.model.escaping import unquoted, xml_safe
from llmconform.reports.model.feature_names import feature_title, in_order
from llmconform.reports.model.features import Health, State
from llmconform.reports.model.providers import ProviderReport

BADGE_COLOURS = {"good": "#1a7f45", "warn": "#946000", "bad": "#c22f26"}
UNDECIDED = "#6b7280"  # a badge with any other tone
CHARACTER_WIDTH = 6.4  # pixels; a badge's text is fitted to it, whatever the font
PADDING = 7  # pixels
MOST_FEATURES = 2  # that a badge names


def badges(provider: ProviderReport) -> dict[str, str]:
    """Returns SVG badges by name, for a provider's checks alone if it has any."""
    checks = [source for source in provider.sources if source.run.manifest.command == "check"]
    provider = replace(provider, sources=checks) if checks else provider
    made = {"verdict": _badge(provider, provider.api, _verdict(provider))}
    if provider.checks:
        made["conformance"] = _badge(provider, "faults", _faulty_features(provider))
        made["coverage"] = _badge(provider, "checked", _coverage(provider))
    return made


def _verdict(provider: ProviderReport) -> State:
    word, tone = provider.verdict_label
    if word != "Fails":
        return State(word.lower(), tone)
    if faults := [cause for cause in provider.faults if not cause.broken.waived]:
        return State(plural(len(faults), "fault"), tone)
    phrases = (one.phrase for one in provider.summary.reasons if one.kind.verdict == "failed")
    return State(next(filter(None, phrases), "fails"), tone)


def _faulty_features(provider: ProviderReport) -> State:
    features = provider.features
    names = [n for n in in_order(features) if features[n].health in (Health.BROKEN, Health.FAULTY)]
    if names:
        return State("in " + unquoted(in_words([*map(feature_title, names)], MOST_FEATURES)), "bad")
    if provider.verdict_label.tone == "unknown":
        return State("not known", "unknown")
    return State("none found", "good" if provider.verdict_label.tone == "good" else "quiet")


def _coverage(provider: ProviderReport) -> State:
    judged = plural(sum(result.exercised for result in provider.checks), "case")
    if provider.summary.reasons_of(ReasonKind.PARTIAL):
        return State(f"{judged}, unfinished", "quiet")
    return State(f"{judged}, a selection" if provider.is_selection else judged, "quiet")


def _badge(provider: ProviderReport, label: str, state: State) -> str:
    value, colour = xml_safe(state.word), BADGE_COLOURS.get(state.tone, UNDECIDED)
    left, right = (round(len(text) * CHARACTER_WIDTH) + 2 * PADDING for text in (label, value))
    return render(
        "badge.svg",
        title=f"{xml_safe(provider.name)}, {label}: {value}",
        halves=[(label, 0, left, "#454b54"), (value, left, right, colour)],
        width=left + right,
        padding=PADDING,
    )
