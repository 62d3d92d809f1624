"""Writes a stage to the run folder as it goes, so that a killed process loses only seconds."""

import json
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic

from llmconform.harness.bench.measure.analyzer import StageTotals
from llmconform.harness.bench.measure.figures import sample_figures, steady_window
from llmconform.harness.files import write_file
from llmconform.harness.results import STAGE_PREFIX, CaseResult, Outcome, decide_outcome
from llmconform.harness.store.run import AmendedRun, Run, reporting_damage
from llmconform.harness.store.samples import SampleTable
from llmconform.harness.store.stages import StageRow
from llmconform.harness.store.upgrade import upgrade_row
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.core.errors import SetupError

UNFINISHED = "unfinished-stage.json"
UNFINISHED_REASON = "The stage never ended, so these are its figures as last written down."
WRITE_SECONDS = 1


class StageLog:
    """Merges one stage's totals, and writes them. A failure to write is kept, and not raised."""

    def __init__(self, run: Run, blank_row: StageRow) -> None:
        self._run, self._blank_row = run, blank_row  # the stage's row before any request
        self._target, self._stage = blank_row["target"], blank_row["stage"]
        self._case = STAGE_PREFIX + self._stage
        self._written_at = monotonic()
        self.totals = StageTotals()
        self.failure: SetupError | None = None

    def add(self, part: StageTotals) -> None:
        self.totals.merge(part)
        self._try(lambda: self._write(part))  # a little at a time, since the sender waits for it
        if monotonic() - self._written_at > WRITE_SECONDS:
            self._try(self._write_unfinished)
            self._written_at = monotonic()

    def result(self, ending: Outcome | None, reason: str, seconds: float = 0.0) -> CaseResult:
        findings = apply_waivers(
            self.totals.findings, self._run.waivers_for(self._target), self._case
        )
        outcome = decide_outcome(findings, ending, strict=self._run.strict)
        if outcome is Outcome.WAIVED and ending is Outcome.INCONCLUSIVE:
            outcome = ending  # a waiver covers its rule, and not the requests that went unanswered
        return CaseResult(
            self._target,
            self._case,
            outcome,
            title="Every reply under this load obeys the rules.",
            reason=reason,
            findings=findings,
            exchanges=self.totals.exchange_ids,
            seconds=seconds,
            stage=self._stage,
        )

    def close(self, row: StageRow, result: CaseResult) -> None:
        self._try(lambda: self._run.append("stages", row))
        self._try(lambda: self._run.add_result(result))
        (self._run.path / UNFINISHED).unlink(missing_ok=True)

    def _try(self, write: Callable[[], None]) -> None:
        try:
            write()
        except SetupError as error:
            self.failure = self.failure or error

    def _write(self, part: StageTotals) -> None:
        for exchange in part.new_exchanges:
            self._run.add_exchange(exchange, self._target, self._case)
        if part.new_samples:
            place = {"target": self._target, "stage": self._stage}
            self._run.append("samples", *(place | row for row in part.new_samples))

    def _write_unfinished(self) -> None:
        state = {"started": self.totals.started, "valid": False, "problems": [UNFINISHED_REASON]}
        result = self.result(Outcome.ERROR, UNFINISHED_REASON)
        rows = {"stages": {**self._blank_row, **state}, "results": asdict(result)}
        write_file(self._run.path / UNFINISHED, json.dumps(rows))


def recovered(run: Run) -> Run:
    """Returns the run with its unfinished stage, if it has one, summed up from the samples."""
    if not (run.path / UNFINISHED).exists():
        return run
    with reporting_damage(run.path / UNFINISHED):
        stored = json.loads((run.path / UNFINISHED).read_bytes())
        row = upgrade_row("stages", stored["stages"], run.release)
        result = upgrade_row("results", stored["results"], run.release)
        samples = SampleTable()
        place = row["target"], row["stage"]
        if any((other["target"], other["stage"]) == place for other in run.rows("stages")):
            return run
        for sample in run.rows("samples"):
            if (sample["target"], sample["stage"]) == place:
                samples.add(sample)
        row |= sample_figures(samples, steady_window(samples, row["concurrency"]))
    row |= dict.fromkeys(("goodput_per_s", "slo_met", "meets_slo", "cost"))
    return AmendedRun(run, added={"stages": [row], "results": [result]})
