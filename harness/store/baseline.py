"""Stores a run's comparison with `--baseline`, so that every later report has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from llmconform.harness.store.run import Run, reporting_damage

BASELINE_TABLE = "baseline"


class Section(NamedTuple):
    title: str
    lines: list[str]  # they quote providers, so each format escapes them
    blocks: bool = False  # whether it keeps the gate from passing


@dataclass(frozen=True)
class BaselineResult:
    """One provider's comparison with the baseline, already put into words."""

    target: str
    started: str  # the baseline's own date
    status: int  # the exit status of `compare`: 1 for a regression, and 2 if not comparable in full
    sections: list[Section]


def worst_baseline(results: Iterable[BaselineResult]) -> BaselineResult:
    """Returns one that regressed if any did, and otherwise one that is not comparable."""
    return max(results, key=lambda result: (result.status == 1, result.status))


def baseline_results(run: Run) -> dict[str, BaselineResult]:
    with reporting_damage(f"The baseline table of {run.path}"):
        return {
            row["target"]: BaselineResult(
                row["target"], row["started"], row["status"], [Section(*s) for s in row["sections"]]
            )
            for row in run.rows(BASELINE_TABLE)
        }
