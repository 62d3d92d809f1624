"""The last step of every run: its summary, its report and any other files asked for."""

from dataclasses import asdict

from llmconform.harness.files import write_file
from llmconform.harness.store.baseline import BASELINE_TABLE
from llmconform.harness.store.run import Run
from llmconform.reports.conclusion import conclusion_of
from llmconform.reports.escaping import printable
from llmconform.reports.html.page import write_report


def close_run(
    run: Run, *, baseline: str | None = None, junit: str | None = None, markdown: str | None = None
) -> tuple[str, int]:
    """Gives the text to print and the exit status. Call `run.finish()` first if it is whole."""
    report = run.path / "report.html"
    changes = [_compared(run, Run.open(baseline))] if baseline else []
    text, document, status = conclusion_of(run)
    write_file(run.path / "summary.json", document + "\n")
    write_report([run], report)
    # Each extra is imported only when asked for, since a short benchmark would feel the wait.
    if junit:
        from llmconform.reports.junit import junit_xml

        write_file(junit, junit_xml(run))
    if markdown:
        from llmconform.reports.markdown import summary_markdown

        write_file(markdown, summary_markdown(run))
    return "\n\n".join([*changes, text, printable(f"Report: {report}")]), status


def _compared(run: Run, baseline: Run) -> str:
    """Stores the comparison, so that it is part of the run's verdict wherever that is shown."""
    from llmconform.harness.compare.gate import compare
    from llmconform.reports.model.comparison import results_by_target
    from llmconform.reports.terminal.compare import comparison_text

    comparison = compare(baseline, run)
    labels = [info.name for info in run.manifest.targets]
    results = results_by_target(comparison, labels, baseline.manifest.started)
    run.append(BASELINE_TABLE, *map(asdict, results))
    if not run.partial:
        run.finish()  # to count the new rows, so that a copy without them is noticed
    return "\n" + comparison_text(comparison)
