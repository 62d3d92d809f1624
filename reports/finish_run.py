"""The last step of every run: its summary, `summary.json`, its report and any other files."""

import json
from dataclasses import asdict
from typing import NamedTuple

from llmconform.harness.files import write_file
from llmconform.harness.store.run import FORMAT, Run, TargetInfo
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.reasons import UNPROVEN, Reason, ReasonKind, Verdict, exit_status
from llmconform.harness.verdict.summary import TargetSummary
from llmconform.providers.core.jsonvalues import Json
from llmconform.reports.model.escaping import printable
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.overview import servers_of
from llmconform.reports.model.providers import ProviderReport, join_by_label, read_sources
from llmconform.reports.output_files import JUNIT, MARKDOWN, write_output
from llmconform.reports.terminal.check import details_text
from llmconform.reports.terminal.overview import overview_text


class Conclusion(NamedTuple):
    """What a run showed."""

    text: str  # for the terminal
    document: str  # its `summary.json`
    status: int  # the exit status
    providers: list[ProviderReport]
    fidelity: list[FidelityReport]


def conclusion_of(run: Run) -> Conclusion:
    providers, fidelity = join_by_label(read_sources([run])), fidelity_reports([run])
    servers = servers_of(providers, fidelity)
    if fidelity:
        from llmconform.reports.terminal.fidelity import fidelity_text

        text, targets = fidelity_text(fidelity), list(map(_fidelity_json, fidelity))
    else:
        text = "\n".join(filter(None, [details_text(providers), overview_text(servers)]))
        targets = [_target_json(provider.sources[0].summary) for provider in providers]
    document = {"format": FORMAT, "partial": run.partial, "targets": targets}
    status = exit_status(server.verdict for server in servers)
    return Conclusion(
        text or "\nNo request was judged.",
        json.dumps(document, indent=2),
        status,
        providers,
        fidelity,
    )


def close_run(
    run: Run, *, junit: str | None = None, markdown: str | None = None
) -> tuple[str, int]:
    """Writes the reports of a run that has ended. Returns the text to print and the exit status."""
    report, baselines = run.path / "report.html", run.baselines()
    text, document, status, providers, fidelity = conclusion_of(run)
    write_file(run.path / "summary.json", document + "\n")
    # Each format is imported only when needed, since `show` or a short benchmark would be slower.
    from llmconform.reports.html.page import report_html

    write_file(report, report_html(providers, fidelity=fidelity))
    if junit:
        from llmconform.reports.junit import junit_xml

        write_output(junit, JUNIT, junit_xml(run))
    if markdown:
        from llmconform.reports.markdown import providers_markdown

        write_output(markdown, MARKDOWN, providers_markdown(providers, fidelity=fidelity))
    if baselines:
        from llmconform.reports.terminal.compare import baselines_text

        text = f"\n{baselines_text(list(baselines.values()))}\n{text}"
    return f"{text}\n\n{printable(f'Report: {report}')}", status


def _info_json(info: TargetInfo) -> Json:
    return {key: getattr(info, key) for key in ("name", "model", "deployment", "tags")}


def _reasons_json(reasons: list[Reason]) -> list[Json]:
    return [{"kind": r.kind, "verdict": r.kind.verdict, "text": r.sentence} for r in reasons]


def _broken_json(broken: BrokenRule) -> Json:
    return {
        "rule": broken.rule,
        "title": broken.title,
        "level": broken.level,
        "count": broken.count,
        "message": broken.example.message,
        "waived": broken.waived,
        "faults": broken.faults,
        **({"fields": broken.fields} if broken.fields else {}),
    }


def _cause_json(cause: Cause) -> Json:
    finding = _broken_json(cause.broken) | {"level": cause.level}
    if trigger := cause.trigger:
        finding["trigger"] = {"text": trigger.sentence, **asdict(trigger)}
    if cause.consequences:
        finding["own_level"] = cause.broken.level
        finding["consequences"] = list(map(_broken_json, cause.consequences))
    return finding


def _target_json(target: TargetSummary) -> Json:
    def subjects(kind: ReasonKind) -> list[str]:
        return [reason.subject for reason in target.reasons_of(kind)]

    def sentences(*kinds: ReasonKind) -> list[str]:
        return [reason.sentence for reason in target.reasons_of(*kinds)]

    return {
        **_info_json(target.info),
        "verdict": target.verdict,
        "reasons": _reasons_json(target.reasons),
        "cases": target.cases,
        "findings": list(map(_cause_json, target.causes)),
        "broken_rules": list(dict.fromkeys(broken.rule for broken in target.broken)),
        "clients": [client.as_json() for client in target.clients],
        "missing_features": subjects(ReasonKind.FEATURE_MISSING),
        "throttled": target.throttled,
        "shortfalls": sentences(*UNPROVEN, ReasonKind.TARGETS_IN_DOUBT, ReasonKind.TPOT_UNKNOWN),
        "missed_targets": sentences(ReasonKind.TARGETS_MISSED),
        "baseline_status": target.baseline.status if target.baseline else None,
        "stale_waivers": subjects(ReasonKind.WAIVER_STALE),
        "stages": [{k: v for k, v in stage.items() if k != "target"} for stage in target.stages],
    }


def _fidelity_json(report: FidelityReport) -> Json:
    result = report.result
    recorded = result.is_recording and result.verdict is Verdict.PASSED
    kept = ("topic", "grade", "statistic", "value", "low", "high", "bounds", "noise")
    return {
        **_info_json(result.info),
        "verdict": result.verdict,
        "reasons": _reasons_json(result.reasons),
        "fidelity": "recorded" if recorded else result.grade,
        "explanation": report.explanation,
        "scores": [{key: getattr(score, key) for key in kept} for score in result.scores],
    }
