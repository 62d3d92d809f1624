"""Writes runs as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from llmconform.harness.bench.stages import highest_rate, length_warnings
from llmconform.harness.results import Level, Outcome
from llmconform.harness.run import Run
from llmconform.reports.charts import distribution_charts, load_charts
from llmconform.reports.files import write_file
from llmconform.reports.findings import finding_anchor, rule_reports
from llmconform.reports.matrix import feature_matrix, keyword_matrix, topics
from llmconform.reports.subjects import Subject, join, read_sources
from llmconform.reports.text import plural, printable
from llmconform.reports.timings import case_timings
from llmconform.reports.words import listed, number, slug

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


def write_report(runs: list[Run], path: Path) -> None:
    """Runs are joined by label. Where two hold the same case or stage, the later one counts."""
    write_file(path, report_html(join(read_sources(runs))))


def report_html(
    subjects: Sequence[Subject], history: object = None, home: str | None = None
) -> str:
    """A site's front page has a `history`, and its other pages link to their `home`."""
    timings = case_timings(subjects)
    load, distributions = load_charts(subjects), distribution_charts(subjects, timings)
    names = [
        "report.js",
        *["chart.umd.min.js", "charts.js"] * bool(load or distributions or history),
    ]
    scripts = [_asset(name) for name in names]
    return render(
        "report.html",
        subjects=subjects,
        dates=sorted({s.run.manifest.started[:10] for one in subjects for s in one.current}),
        rules=rule_reports(subjects),
        features=feature_matrix(subjects),
        keywords=keyword_matrix(subjects),
        cases=sorted(
            ((r, s) for s in subjects for r in s.summary.results), key=lambda c: c[0].case
        ),
        timings=timings,
        load_charts=load,
        distributions=distributions,
        speed_warnings=length_warnings(row for one in subjects for row in one.summary.stages),
        history=history,
        home=home,
        style=_asset("report.css"),
        scripts=scripts,
        script_hashes=" ".join(map(_hash, scripts)),
    )


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "plural": plural, "listed": listed, "slug": slug}
    environment.filters |= {
        "tone": TONES.get,
        "topics": topics,
        "prose": _prose,
        "flattened": _flattened,
    }
    environment.filters |= {"highest_rate": highest_rate}
    environment.globals |= {"finding_anchor": finding_anchor, "Level": Level, "Outcome": Outcome}
    return environment


def _visible(value: object) -> object:
    """Spells out the characters that would hide or reorder a provider's words."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(text: str) -> Markup:
    """Our own sentences, with `code` in backticks."""
    parts = printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else escape(part)
        for place, part in enumerate(parts)
    )


def _flattened(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The settings that are set, each with its distinct values, however deep they lie."""
    found: dict[str, list[str]] = {}

    def visit(name: str, value: object) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                visit(f"{name} {key}" if name in ("slo", "prices") or " " in name else key, item)
        elif isinstance(value, list):
            for item in value:
                visit(name, item)
        elif value:
            found.setdefault(name.replace("_", " "), []).append(str(value))

    visit("", settings | {"waivers": len(settings.get("waivers", []))})
    return [(name, ", ".join(dict.fromkeys(values))) for name, values in found.items()]


def _asset(name: str) -> Markup:
    return Markup((TEMPLATES / name).read_text(encoding="utf-8"))


def _hash(script: str) -> str:
    """The page's security policy lets only our own scripts run, and nothing be fetched."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
