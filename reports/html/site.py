"""Writes a static site: the latest results, their history, a page for each run, and badges."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from llmconform.harness.files import read_text, reporting_os_errors, write_file
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import StageRow, load_of
from llmconform.harness.wording import Ratio, plural, slug
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.errors import SetupError
from llmconform.reports.html.charts import Chart, Point, axis, drawable, series
from llmconform.reports.html.page import History, HistoryEntry, render, report_html
from llmconform.reports.model.escaping import xml_safe
from llmconform.reports.model.fidelity import fidelity_reports
from llmconform.reports.model.providers import (
    ProviderReport,
    ProviderRun,
    join_by_label,
    read_sources,
)
from llmconform.reports.model.public import PublicRun
from llmconform.reports.model.speed import caveat

INVENTORY = ".llmconform-site"  # lists the files that we wrote, and so may replace or remove
LABELS = ".llmconform-labels"  # which runs had which public label, so that badges stay in place
OUR_FILE = re.compile(r"index\.html|runs/[\w-]+\.html|badges/\w[\w.-]*/\w+\.svg")
BADGE_COLOURS = {"good": "#1a7f45", "warn": "#946000", "bad": "#c22f26"}
NEUTRAL = "#2f62c9"  # a badge with a percentage
UNDECIDED = "#6b7280"  # a badge with any other tone
CHARACTER_WIDTH = 6.4  # pixels; a badge's text is fitted to it, whatever the font
PADDING = 7  # pixels


def write_site(runs: Sequence[Run], folder: Path) -> Path:
    """Writes the site, and returns its front page. Other files, such as CNAME, are left alone."""
    inventory = folder / INVENTORY
    listed = read_text(inventory).split() if inventory.is_file() else []
    earlier = set(filter(OUR_FILE.fullmatch, listed))
    files = dict(_files(runs))
    for name in files.keys() - earlier:
        if (folder / name).exists():
            raise SetupError(f"{folder / name} is not from an earlier build. Use another --out.")
    write_file(inventory, "\n".join(sorted(earlier | files.keys())))  # in case we are interrupted
    write_file(folder / ".nojekyll", "")
    public = [run for run in runs if isinstance(run, PublicRun)]
    labels = [pair for run in public for pair in run.label_keys().items()]
    if labels:
        write_file(folder / LABELS, "".join(f"{key} {label}\n" for key, label in labels))
    for name, content in files.items():
        write_file(folder / name, content)
    # A page from an earlier build may hold what --public now leaves out.
    for name in earlier - files.keys():
        _remove(folder / name)
    write_file(inventory, "\n".join(sorted(files)))
    return folder / "index.html"


def earlier_labels(folder: Path) -> dict[str, str]:
    """Returns the labels that the last public build in `folder` gave, by their keys."""
    text = read_text(folder / LABELS) if (folder / LABELS).is_file() else ""
    return dict(re.findall(r"^(\w+) (provider-[\w-]+)$", text, re.MULTILINE))


def _files(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    latest: list[ProviderRun] = []
    entries, stamps = [], Counter[str]()
    labels = sorted({info.name for run in runs for info in run.manifest.targets})
    styles = {label: place for place, label in enumerate(labels)}
    for run in sorted(runs, key=lambda run: run.manifest.started):
        stamp = re.sub(r"\D", "", run.manifest.started)[:14]
        stamps[stamp] += 1
        page = f"runs/{stamp}-{stamps[stamp]}.html"
        own = read_sources([run])
        providers = join_by_label(own, styles)
        fidelity = fidelity_reports([run])
        yield page, report_html(providers, index_url="../index.html", fidelity=fidelity)
        vars(run).pop("exchanges", None)  # a year of nightly runs would not fit in memory
        latest = [old for old in latest if not any(_replaces(new, old) for new in own)] + own
        entries += [HistoryEntry(provider, run.manifest.started, page) for provider in providers]
    providers = join_by_label(sorted(latest, key=lambda source: source.summary.info.name), styles)
    images = {provider.name: _badge_files(provider) for provider in providers}
    for own_images in images.values():
        yield from own_images.items()
    history = History(entries, history_charts(providers, entries), images)
    yield "index.html", report_html(providers, history=history, fidelity=fidelity_reports(runs))


def _badge_files(provider: ProviderReport) -> dict[str, str]:
    folder = f"badges/{slug(provider.name)}"
    return {f"{folder}/{name}.svg": svg for name, svg in badges(provider).items()}


def _replaces(new: ProviderRun, old: ProviderRun) -> bool:
    """Returns whether `new` replaces `old` whole, so that dropped cases leave the front page."""
    manifest = new.run.manifest
    same_provider = new.summary.info.name == old.summary.info.name
    alike = same_provider and manifest.command == old.run.manifest.command
    covers_all = manifest.command == "bench" or manifest.settings.get("every_case")
    return alike and bool(covers_all) and not new.run.partial


def _remove(path: Path) -> None:
    with reporting_os_errors(f"remove {path}"):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()  # a badge folder is named after its provider


def badges(provider: ProviderReport) -> dict[str, str]:
    """Returns SVG badges by name, for a provider's checks alone if it has any."""
    checks = [source for source in provider.sources if source.run.manifest.command == "check"]
    provider = replace(provider, sources=checks) if checks else provider
    word, tone = provider.verdict_label
    api = DIALECTS[provider.info.dialect].short_title
    made = {"verdict": _badge(provider, api, word.lower(), BADGE_COLOURS.get(tone, UNDECIDED))}
    for name, share in {"conformance": provider.conformance, "coverage": provider.coverage}.items():
        if share.whole:
            scope = " of a selection" if provider.is_selection else ""
            # An incomplete run shows no bare percentage.
            scope = " so far" if provider.summary.partial else scope
            made[name] = _badge(provider, name, f"{share.percent}%{scope}", NEUTRAL)
    return made


def _badge(provider: ProviderReport, label: str, value: str, colour: str) -> str:
    left, right = (round(len(text) * CHARACTER_WIDTH) + 2 * PADDING for text in (label, value))
    return render(
        "badge.svg",
        title=f"{xml_safe(provider.name)}, {label}: {value}",
        halves=[(label, 0, left, "#454b54"), (value, left, right, colour)],
        width=left + right,
        padding=PADDING,
    )


def history_charts(
    providers: Sequence[ProviderReport], entries: Sequence[HistoryEntry]
) -> list[Chart]:
    """Returns charts of how each provider has changed from run to run."""
    runs = [(one, [e for e in entries if e.provider.name == one.name]) for one in providers]

    def share_chart(title: str, unit: str, share: Callable[[ProviderReport], Ratio]) -> Chart:
        lines = []
        for provider, own in runs:
            points = defaultdict(list)
            for entry in own:
                if (value := share(entry.provider)).whole:
                    points[_selection(entry.provider)].append(_point(entry, value.percent))
            lines += [
                series(provider, line, suffix, variant)
                for variant, (suffix, line) in enumerate(points.items())
            ]
        return Chart(title, axis("Date", "date"), axis(unit, "percent"), lines)

    def stage_chart(title: str, unit: str, figure: Callable[[StageRow], float | None]) -> Chart:
        lines = []
        for provider, own in (pair for pair in runs if pair[0].stages):
            name, points = _heaviest_stage(provider), defaultdict(list)
            for entry in own:
                stage = entry.provider.stages.get(name)
                if stage and (value := figure(stage.row)) is not None:
                    points[_lengths(stage.row)].append(_point(entry, value, caveat(stage.row)))
            lines += [
                series(provider, line, f", {name}{lengths if len(points) > 1 else ''}", variant)
                for variant, (lengths, line) in enumerate(points.items())
            ]
        return Chart(title, axis("Date", "date"), axis(unit), lines)

    charts = [
        share_chart("Conformance", "Percent of features", lambda one: one.conformance),
        share_chart("Coverage", "Percent of cases", lambda one: one.coverage),
        stage_chart("Throughput", "Output tokens a second", lambda row: row["output_tokens_per_s"]),
        stage_chart("Time to first token", "Median, ms", lambda row: row["ttft_ms"]["p50"]),
    ]
    return drawable(charts)


def _heaviest_stage(provider: ProviderReport) -> str:
    latest = next(source.stages for source in reversed(provider.sources) if source.stages)
    return str(max((stage.row for stage in latest.values()), key=load_of)["stage"])


def _selection(provider: ProviderReport) -> str:
    """Returns a suffix for the cases chosen, since a line joins only checks of the same cases."""
    if not provider.is_selection:
        return ""
    settings = provider.sources[-1].run.manifest.settings
    return ", quick" if settings.get("quick") else f", {plural(len(provider.checks), 'case')}"


def _lengths(row: StageRow) -> str:
    return f", {row['asked_input_tokens'] or 'own'} tokens in and {row['asked_output_tokens']} out"


def _point(entry: HistoryEntry, value: float, note: str = "") -> Point:
    note = note or ("partial" if entry.provider.summary.partial else "")
    when = datetime.fromisoformat(entry.started).timestamp() * 1000
    return {"x": when, "y": value, "invalid": bool(note), "tag": note, "note": note}
