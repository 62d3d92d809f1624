"""Writes runs as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from llmconform.harness.compare.speed import length_warnings
from llmconform.harness.files import write_file
from llmconform.harness.store.run import Run
from llmconform.providers.apis import DIALECTS
from llmconform.reports.html.charts import distribution_charts, load_charts
from llmconform.reports.html.history import History
from llmconform.reports.html.templating import asset, render
from llmconform.reports.html.traffic import traffic_charts
from llmconform.reports.model.clients import STANDINGS, client_table
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.findings import rule_reports
from llmconform.reports.model.matrix import feature_matrix, keyword_matrix
from llmconform.reports.model.providers import ProviderReport, join, read_sources
from llmconform.reports.model.timings import case_timings


def write_report(runs: list[Run], path: str | Path) -> None:
    """Runs are joined by label. Where two hold the same case or stage, the later one counts."""
    write_file(path, report_html(join(read_sources(runs)), fidelity=fidelity_reports(runs)))


def report_html(
    subjects: Sequence[ProviderReport],
    history: History | None = None,
    home: str | None = None,
    fidelity: Sequence[FidelityReport] = (),
) -> str:
    """A site's front page has a `history`, and its other pages link to their `home`."""
    timings = case_timings(subjects)
    load, distributions = load_charts(subjects), distribution_charts(subjects, timings)
    scripts = [asset("report.js")]
    traffic = traffic_charts(subjects)
    if load or distributions or traffic or history:
        scripts += [asset("chart.umd.min.js"), asset("charts.js")]
    cases = [(result, subject) for subject in subjects for result in subject.summary.results]
    stages = [row for subject in subjects for row in subject.summary.stages]
    return render(
        "report.html",
        subjects=subjects,
        fidelity=fidelity,
        dates=sorted({s.run.manifest.started[:10] for one in subjects for s in one.current}),
        apis=list(dict.fromkeys(DIALECTS[one.info.dialect].title for one in subjects)),
        clients=client_table(subjects),
        client_standings=STANDINGS,
        rules=rule_reports(subjects),
        features=feature_matrix(subjects),
        keywords=keyword_matrix(subjects),
        cases=sorted(cases, key=lambda pair: pair[0].case),
        timings=timings,
        stages=stages,
        length_warnings=length_warnings(stages),
        load_charts=load,
        distributions=distributions,
        traffic=traffic,
        history=history,
        home=home,
        style=asset("report.css"),
        scripts=scripts,
        script_hashes=" ".join(map(_hash, scripts)),
    )


def _hash(script: str) -> str:
    """The page's security policy lets only our own scripts run, and nothing be fetched."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
