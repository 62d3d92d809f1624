"""The last step of every run: its summary, its report and any other files asked for."""

from llmconform.harness.files import write_file
from llmconform.harness.store.baseline import baseline_results
from llmconform.harness.store.run import Run
from llmconform.reports.conclusion import conclusion_of
from llmconform.reports.html.page import write_report
from llmconform.reports.output_files import JUNIT, MARKDOWN, write_output
from llmconform.reports.text.escaping import printable


def close_run(
    run: Run, *, junit: str | None = None, markdown: str | None = None
) -> tuple[str, int]:
    """Writes the reports of a run that has ended. Returns the text to print and the exit status."""
    report, baselines = run.path / "report.html", baseline_results(run)
    text, document, status = conclusion_of(run)
    write_file(run.path / "summary.json", document + "\n")
    write_report([run], report)
    # Each extra is imported only when asked for, since a short benchmark would feel the wait.
    if junit:
        from llmconform.reports.junit import junit_xml

        write_output(junit, JUNIT, junit_xml(run))
    if markdown:
        from llmconform.reports.markdown import summary_markdown

        write_output(markdown, MARKDOWN, summary_markdown(run))
    if baselines:
        from llmconform.reports.terminal.compare import baselines_text

        text = f"\n{baselines_text(list(baselines.values()))}\n\n{text}"
    return f"{text}\n\n{printable(f'Report: {report}')}", status
