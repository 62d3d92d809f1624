"""What a run of any kind comes to: in words, as JSON and as an exit status."""

from typing import NamedTuple

from llmconform.harness.fidelity.store import FIDELITY
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.reasons import exit_status
from llmconform.harness.verdict.summary import summarise
from llmconform.reports.model.fidelity import fidelity_reports
from llmconform.reports.model.summary_json import summary_json, target_json
from llmconform.reports.terminal.check import summary_text


class RunConclusion(NamedTuple):
    text: str
    json: str
    status: int


def conclusion_of(run: Run) -> RunConclusion:
    if run.manifest.command == FIDELITY:
        from llmconform.reports.terminal.fidelity import fidelity_text

        reports = fidelity_reports([run])
        document = summary_json(run, [report.summary_json() for report in reports])
        status = exit_status(report.result.verdict for report in reports)
        return RunConclusion(fidelity_text(reports), document, status)
    summary = summarise(run)
    document = summary_json(run, [target_json(target) for target in summary.targets])
    return RunConclusion(summary_text(run, summary), document, summary.exit_status)
