"""Reads what a run of the suites concluded."""

from llmconform.harness.results import Level
from llmconform.harness.store.run import Run


def results_of(done, folder):
    """The results of a finished command, which must have judged every case."""
    assert done.returncode in (0, 1), done.stdout[-2000:] + done.stderr[-2000:]
    return Run.open(folder).results()


def broken(results):
    """The MUST and SHOULD rules that broke."""
    gating = (Level.MUST, Level.SHOULD)
    return {found.rule for result in results for found in result.findings if found.level in gating}
