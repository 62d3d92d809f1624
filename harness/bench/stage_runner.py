"""One target's stages: each is sent, then judged, then written down."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Protocol

from llmconform.harness.bench.budget import affordable
from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.load.collect import (
    Interrupts,
    Spool,
    StageOutcome,
    StageProgress,
    collect,
)
from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.load.workers import Fleet
from llmconform.harness.bench.measure import validity
from llmconform.harness.bench.measure.ending import key_refused, stage_ending
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.measure.stage_row import slo_in_doubt, stage_figures
from llmconform.harness.bench.plan import BenchPlan, Load
from llmconform.harness.bench.rate_search import next_rate
from llmconform.harness.bench.warm_up import RefusedError, Rehearsal
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.config.waivers import Waiver, apply_waivers
from llmconform.harness.results import STAGE_PREFIX, CaseResult, Outcome, decide
from llmconform.harness.store.run import Run, TargetInfo, from_row
from llmconform.harness.store.stages import StageRow
from llmconform.providers.errors import SetupError

ROWS_A_WRITE = 1000


class Watcher(Protocol):
    """Follows a benchmark as it goes."""

    def sending(self, label: str, share: WorkerLoad, pulse: StageProgress) -> None: ...

    def judging(self, label: str, share: WorkerLoad, done: int, total: int) -> None: ...

    def finished(self, result: CaseResult, row: StageRow | None) -> None: ...


@dataclass
class BenchTarget:
    """A target that has been reached and warmed up."""

    info: TargetInfo
    channel: Channel
    rehearsals: list[Rehearsal | RefusedError]  # for each workload
    tokens_spent: int = 0
    requests_sent: int = 0


class StageRunner:
    def __init__(
        self, plan: BenchPlan, subject: BenchTarget, fleet: Fleet, run: Run, watcher: Watcher
    ) -> None:
        self._plan, self._subject, self._fleet = plan, subject, fleet
        self._run, self._watcher, self._label = run, watcher, subject.info.name
        self._dead_end: str | None = None  # why no more stages can run
        self._met_targets = False  # in an earlier stage of this workload

    def run(self, workload: Workload, rehearsal: Rehearsal | RefusedError) -> None:
        rows: list[StageRow] = []
        for load in self._loads(rows):
            self._met_targets = any(row["meets_slo"] for row in rows)
            if isinstance(rehearsal, RefusedError):
                self._skip(WorkerLoad(load, workload), Outcome.UNSUPPORTED, str(rehearsal))
                continue
            fresh = rehearsal.workload.after(self._subject.requests_sent)
            if row := self._stage(WorkerLoad(load.sized(), fresh, rehearsal.expected_latency)):
                rows.append(row)

    def _loads(self, rows: list[StageRow]) -> Iterator[Load]:
        """In a search, each load follows from the `rows` of those before it."""
        yield from self._plan.loads
        while self._plan.find_rate and rows and not self._dead_end and (rate := next_rate(rows)):
            yield replace(self._plan.loads[0], rate=rate)

    def _stage(self, wanted: WorkerLoad) -> StageRow | None:
        share, budget = wanted, self._plan.budget
        if budget is not None:
            share = affordable(wanted, budget - self._subject.tokens_spent)
        spent = f"The budget of {budget or 0:,} tokens is spent."
        if not self._fleet.handles:
            self._dead_end = " ".join(["No worker is left.", *self._fleet.take_losses()])
        if self._dead_end or share.load.requests == 0:
            self._dead_end = self._dead_end or spent
            self._skip(share, Outcome.ERROR, self._dead_end)
            return None
        spool, interrupts = Spool(self._run.path), Interrupts()
        with interrupts.counted():
            show = partial(self._watcher.sending, self._label, share)
            course = collect(self._fleet, share, spool, interrupts, show)
            ledger = self._judge(share, spool, interrupts, course)
            if share.load != wanted.load and len(ledger.samples) == share.load.requests:
                course.cut_short.append(spent)
            row = self._write_down(share, ledger, course)
        if interrupts.count:
            raise KeyboardInterrupt
        if spool.error:
            raise SetupError(f"Cannot write to {self._run.path}: {spool.error.strerror}.")
        if any(effort.gave_up for effort in course.efforts):
            self._dead_end = f"Not sent, since {share.name} was abandoned."
        elif key_refused(row):
            self._dead_end = f"Not sent, since the key was not accepted in {share.name}."
        self._subject.tokens_spent += ledger.tokens
        self._subject.requests_sent += ledger.next_index
        return row

    def _judge(
        self, share: WorkerLoad, spool: Spool, interrupts: Interrupts, course: StageOutcome
    ) -> Ledger:
        ledger = Ledger(share, self._subject.channel)
        with closing(spool.drain()) as records:
            for record in records:
                if interrupts.count > 1:
                    course.cut_short.append("Judging was interrupted, and the rest were dropped.")
                    break
                ledger.add(record)
                self._watcher.judging(self._label, share, ledger.requests, spool.count)
        return ledger

    def _write_down(self, share: WorkerLoad, ledger: Ledger, course: StageOutcome) -> StageRow:
        row = stage_figures(share, ledger, course, self._plan, self._label)
        problems = [*course.cut_short, *validity.load_problems(row)]
        if self._subject.channel.is_remote and row["failed"] < row["requests"]:
            problems += validity.client_problems(row, self._plan.max_lag_ms)
        row["valid"], row["problems"] = not problems, problems
        row["notes"] = list(validity.notes(row, share, ledger))
        row["slo_in_doubt"] = bool(self._plan.slo) and slo_in_doubt(row, ledger.samples, self._plan)
        result = self._result(share, ledger, course, row)
        try:
            for exchange in ledger.exchanges:
                self._run.add_exchange(exchange, self._label, result.case)
            place = {"target": self._label, "stage": share.name}
            rows = (place | asdict(sample) for sample in ledger.samples)
            while some := list(islice(rows, ROWS_A_WRITE)):
                self._run.append("samples", *some)
            self._run.append("stages", row)
            self._run.add_result(result)
        finally:  # on a full disk, the screen is the only place for the figures
            self._watcher.finished(result, row)
        return row

    def _result(
        self, share: WorkerLoad, ledger: Ledger, course: StageOutcome, row: StageRow
    ) -> CaseResult:
        case, settings = STAGE_PREFIX + share.name, self._run.manifest.settings
        waivers = [from_row(Waiver, waiver) for waiver in settings.get("waivers", [])]
        findings = apply_waivers(ledger.findings, waivers, self._label, case)
        may_overload = self._plan.find_rate or self._met_targets
        ending, reason = stage_ending(row, ledger.problems, may_overload=may_overload)
        if course.cut_short and not key_refused(row):
            ending, reason = Outcome.ERROR, " ".join(course.cut_short)
        return CaseResult(
            self._label,
            case,
            decide(findings, ending, strict=bool(settings.get("strict"))),
            title="Every reply under this load obeys the rules.",
            reason=reason,
            findings=findings,
            exchanges=[exchange.id for exchange in ledger.exchanges],
            seconds=row["seconds"],
            stage=share.name,
        )

    def _skip(self, share: WorkerLoad, outcome: Outcome, reason: str) -> None:
        result = CaseResult(
            self._label, STAGE_PREFIX + share.name, outcome, reason=reason, stage=share.name
        )
        self._run.add_result(result)
        self._watcher.finished(result, None)
