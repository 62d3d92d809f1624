"""Opens a run folder for reading, and recovers the results of a process that was killed."""

from pathlib import Path

from llmconform.harness.store.run import SERVE, Run


def open_run(path: str | Path) -> Run:
    """Returns the run, with whatever a killed process had stored and not yet summed up."""
    return _recovered(Run.open(path))


def open_latest(path: str | Path) -> Run:
    """Returns the run at `path` or, of a folder of runs, the one that started last."""
    return _recovered(Run.open_latest(path))


def _recovered(run: Run) -> Run:
    if run.partial and run.manifest.command == "bench":
        from llmconform.harness.bench import stage_log

        return stage_log.recovered(run)
    if run.partial and run.manifest.command == SERVE:
        from llmconform.harness.proxy import tally

        return tally.recovered(run)
    return run
