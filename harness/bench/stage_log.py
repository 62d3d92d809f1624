"""Writes a stage down while it runs, so that even a killed process loses only seconds."""

import json
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic

from llmconform.harness.bench.measure.examiner import ReplyTally
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.measure.stage_row import sample_figures
from llmconform.harness.bench.measure.throughput import steady_window
from llmconform.harness.bench.workers.collect import StageProgress
from llmconform.harness.files import write_file
from llmconform.harness.results import STAGE_PREFIX, CaseResult, Outcome, decide
from llmconform.harness.store.run import AmendedRun, Run
from llmconform.harness.store.samples import SampleTable
from llmconform.harness.store.stages import StageRow
from llmconform.harness.store.upgrade import upgrade_row
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.core.errors import SetupError

UNFINISHED = "unfinished-stage.json"
UNFINISHED_REASON = "The stage never ended, so these are its figures as last written down."
WRITE_SECONDS = 1


class StageLog:
    """`blank` is the stage's row before any request. A failure to write is kept, not raised."""

    def __init__(self, run: Run, blank: StageRow, show: Callable[[StageProgress], None]) -> None:
        self._run, self._blank, self._show = run, blank, show
        self._place = {"target": blank["target"], "stage": blank["stage"]}
        self._written_at = monotonic()
        self.ledger = Ledger()
        self.failure: SetupError | None = None

    def show(self, progress: StageProgress) -> None:
        self._show(progress)

    def add(self, tally: ReplyTally) -> None:
        self.ledger.add(tally)
        self._try(lambda: self._write(tally))  # a little at a time, since the sender waits for it
        if monotonic() - self._written_at > WRITE_SECONDS:
            self._try(self._write_unfinished)
            self._written_at = monotonic()

    def result(self, ending: Outcome | None, reason: str, seconds: float = 0.0) -> CaseResult:
        label, stage = self._blank["target"], self._blank["stage"]
        settings = self._run.manifest.settings
        findings = apply_waivers(
            self.ledger.findings, self._run.waivers, label, STAGE_PREFIX + stage
        )
        outcome = decide(findings, ending, strict=bool(settings.get("strict")))
        if outcome is Outcome.WAIVED and ending is Outcome.INCONCLUSIVE:
            outcome = ending  # a waiver covers its rule, and not the requests that went unanswered
        return CaseResult(
            label,
            STAGE_PREFIX + stage,
            outcome,
            title="Every reply under this load obeys the rules.",
            reason=reason,
            findings=findings,
            exchanges=self.ledger.exchanges,
            seconds=seconds,
            stage=stage,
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

    def _write(self, tally: ReplyTally) -> None:
        for exchange in tally.exchanges:
            self._run.add_exchange(
                exchange, self._blank["target"], STAGE_PREFIX + self._blank["stage"]
            )
        if tally.samples:
            self._run.append("samples", *(self._place | row for row in tally.samples))

    def _write_unfinished(self) -> None:
        state = {"started": self.ledger.started, "valid": False, "problems": [UNFINISHED_REASON]}
        row = {**self._blank, **state}
        result = self.result(Outcome.ERROR, UNFINISHED_REASON)
        write_file(
            self._run.path / UNFINISHED, json.dumps({"stages": row, "results": asdict(result)})
        )


def recovered(run: Run) -> Run:
    """With the stage in which it was killed, or still is, summed up from its samples."""
    try:
        stored = json.loads((run.path / UNFINISHED).read_bytes())
        row, result = (
            upgrade_row(name, stored[name], run.release) for name in ("stages", "results")
        )
        samples = SampleTable()
        place = row["target"], row["stage"]
        if any((other["target"], other["stage"]) == place for other in run.rows("stages")):
            return run
        for sample in run.rows("samples"):
            if (sample["target"], sample["stage"]) == place:
                samples.add(sample)
        row |= sample_figures(samples, steady_window(samples, row["concurrency"]))
    except FileNotFoundError:
        return run
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{run.path / UNFINISHED} is damaged: {error!r}.") from error
    row |= dict.fromkeys(("goodput_per_s", "slo_met", "meets_slo", "cost"))
    return AmendedRun(run, added={"stages": [row], "results": [result]})
