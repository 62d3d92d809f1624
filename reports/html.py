"""Writes runs as one self-contained HTML file."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from llmconform.harness.run import Run


def write_report(runs: list[Run], path: Path) -> None:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    template = Environment(loader=loader, autoescape=True).get_template("report.html")
    page = template.render(results=[result for run in runs for result in run.results()])
    path.write_bytes(page.encode(errors="backslashreplace"))
