"""Writes runs as one self-contained HTML file, from templates/. Every value is escaped."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from llmconform.harness.results import Level, Outcome
from llmconform.harness.rules.core.registry import title_of
from llmconform.harness.store.reliability import Blame, causes_by_blame
from llmconform.harness.store.run import Manifest
from llmconform.harness.verdict.compare_speed import length_warnings
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.harness.wording import capitalised, in_words, moment, number, plural, share, slug
from llmconform.providers.apis import DIALECTS
from llmconform.reports.html.charts import (
    Chart,
    chart_table,
    distribution_charts,
    load_charts,
    reliability_charts,
    stage_charts,
    sweep_charts,
)
from llmconform.reports.html.matrices import Matrices
from llmconform.reports.model.clients import client_table
from llmconform.reports.model.columns import html_columns
from llmconform.reports.model.escaping import printable, unquoted
from llmconform.reports.model.feature_names import feature_title, topics
from llmconform.reports.model.fidelity import FidelityReport
from llmconform.reports.model.findings import finding_anchor, rule_reports
from llmconform.reports.model.loads import (
    load_text,
    rounded,
    shared_notes,
    stage_text,
    workload_text,
)
from llmconform.reports.model.overview import Server, comparisons, servers_of
from llmconform.reports.model.providers import (
    CLIENT_LABELS,
    ProviderReport,
)
from llmconform.reports.model.puppets import puppet_matrix
from llmconform.reports.model.speed import caveat, judged_on_targets
from llmconform.reports.model.timings import case_timings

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
UNNAMED_KEYS = ("bench", "loads", "workloads")  # keys of the settings that tell a reader nothing


class HistoryEntry(NamedTuple):
    """One server in one run."""

    server: Server
    manifest: Manifest
    page: str


class History(NamedTuple):
    """The earlier runs, their charts and the badges, for a site's front page."""

    entries: list[HistoryEntry]  # oldest first
    charts: list[Chart]
    badges: dict[str, dict[str, str]]  # by provider, and then by file


def report_html(
    providers: Sequence[ProviderReport],
    history: History | None = None,
    index_url: str | None = None,
    fidelity: Sequence[FidelityReport] = (),
) -> str:
    """Returns a page. A site's front page has a `history`, and its others an `index_url`."""
    # A puppet is too small for its timings to say how fast an engine is.
    timings = case_timings([[] if one.has_puppet else one.checks for one in providers])
    charts = {
        "load_charts": load_charts(providers),
        "sweep_charts": sweep_charts(providers),
        "stage_charts": stage_charts(providers),
        "reliability_charts": reliability_charts(providers),
        "distributions": distribution_charts(providers, timings),
    }
    scripts = [_asset("report.js")]
    if history or any(charts.values()):
        scripts += [_asset("chart.umd.min.js"), _asset("charts.js")]
    stages = [(one, row) for one in providers for speed in one.speed for row in speed.rows]
    rows = [row for _, row in stages]
    runs = [s.run for one in providers for s in one.current] + [one.result.run for one in fidelity]
    matrices = Matrices([provider for provider in providers if provider.checks])
    cases = [(result, provider) for provider in providers for result in provider.summary.results]
    servers = servers_of(providers, fidelity)
    return render(
        "report.html",
        providers=providers,
        servers=servers,
        comparisons=comparisons(servers),
        fidelity=fidelity,
        dates=sorted({run.manifest.started[:10] for run in runs}),
        apis=list(dict.fromkeys(DIALECTS[one.info.dialect].title for one in providers)),
        puppets=puppet_matrix(providers) if providers[1:] else None,
        clients=client_table(providers),
        rules=rule_reports(providers),
        matrices=matrices,
        cases=sorted(cases, key=lambda pair: pair[0].case),
        timings=timings,
        stages=stages,
        stage_rows=rows,
        stage_notes=[
            (one, alike, notes)
            for one in providers
            for alike, notes in shared_notes([row for speed in one.speed for row in speed.rows])
        ],
        stage_columns=html_columns(rows),
        length_warnings=length_warnings(rows),
        **charts,
        history=history,
        index_url=index_url,
        style=_asset("report.css"),
        scripts=scripts,
        script_hashes=" ".join(map(_hash, scripts)),
    )


def _hash(script: str) -> str:
    """Returns a script's hash for the page's security policy, which lets only ours run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def _asset(name: str) -> Markup:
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
        causes_by_blame=causes_by_blame,
        capitalised=capitalised,
        caveat=caveat,
        chart_table=chart_table,
        feature_title=feature_title,
        judged_on_targets=judged_on_targets,
        load_text=load_text,
        moment=moment,
        stage_text=stage_text,
        title_of=title_of,
        unquoted=unquoted,
        workload_text=workload_text,
        in_words=in_words,
        number=number,
        plural=plural,
        prose=_prose,
        share=share,
        slug=slug,
        tone=TONES.get,
        topics=topics,
    )
    environment.globals.update(
        finding_anchor=finding_anchor,
        client_labels=CLIENT_LABELS,
        baseline_verdicts=BASELINE_VERDICTS,
        Outcome=Outcome,
        Blame=Blame,
    )
    return environment


def _visible(value: object) -> object:
    """Spells out the characters that would hide or reorder a provider's words."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _breakable(label: str) -> Markup:
    """Lets a label that is too long for its cell break at its punctuation, not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[+/:_.])", printable(label)))


def _prose(text: str) -> Markup:
    """Returns our own sentences as HTML, with what is in backticks as code."""
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else escape(part)
        for place, part in enumerate(printable(text).split("`"))
    )


def _flattened(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the settings that are set, each with its distinct values, however deeply nested."""
    found = defaultdict(list)
    for name, value in _leaves("", settings):
        found[name.replace("_", " ").strip()].append(
            rounded(value) if isinstance(value, float) and value % 1 else str(value)
        )
    return [(name, ", ".join(dict.fromkeys(values))) for name, values in found.items()]


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(name if key in UNNAMED_KEYS else f"{name} {key}", item)
    elif isinstance(value, list | tuple):  # a range is a tuple until the run is stored
        for item in value:
            yield from _leaves(name, item)
    elif value:
        yield name, value
