"""One target's stages: each is sent, judged and written down."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from llmconform.harness.bench.budget import affordable
from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.measure import validity
from llmconform.harness.bench.measure.ending import account_refused, stage_ending
from llmconform.harness.bench.measure.examiner import Brief, Examiner, has_users_rules
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.measure.stage_row import slo_in_doubt, stage_figures
from llmconform.harness.bench.plan import BenchPlan, Load
from llmconform.harness.bench.rate_search import next_rate
from llmconform.harness.bench.server_metrics import Scrape, ServerMetrics, add_to_slices
from llmconform.harness.bench.stage_log import StageLog
from llmconform.harness.bench.warm_up import RefusedError, Rehearsal
from llmconform.harness.bench.workers.collect import (
    Interrupts,
    StageProgress,
    collect,
)
from llmconform.harness.bench.workers.fleet import Fleet
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.results import STAGE_PREFIX, CaseResult, Outcome
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.store.stages import StageRow
from llmconform.providers.core.exchange import Exchange

FEW_STREAMS = 4


class Watcher(Protocol):
    """Follows a benchmark as it goes."""

    def begins(self, plan: BenchPlan) -> None: ...

    def sending(self, label: str, share: WorkerLoad, pulse: StageProgress) -> None: ...

    def finished(self, result: CaseResult, row: StageRow | None) -> None: ...


@dataclass
class BenchTarget:
    """A target that has been reached and warmed up."""

    info: TargetInfo
    channel: Channel
    rehearsals: list[Rehearsal | RefusedError]  # for each workload
    tokens_spent: int = 0
    requests_sent: int = 0
    metrics: ServerMetrics | None = None
    failed_probes: list[Exchange] = field(default_factory=list)  # from before its first stage


class StageRunner:
    def __init__(
        self, plan: BenchPlan, subject: BenchTarget, fleet: Fleet, run: Run, watcher: Watcher
    ) -> None:
        self._plan, self._subject, self._fleet = plan, subject, fleet
        self._run, self._watcher, self._label = run, watcher, subject.info.name
        self._dead_end: str | None = None  # why no more stages can run
        self._may_overload = False  # the stage is there to find the limit

    def run(self, workload: Workload, rehearsal: Rehearsal | RefusedError) -> None:
        rows: list[StageRow] = []
        for load in self._loads(rows):
            self._may_overload = self._plan.find_rate or any(row["meets_slo"] for row in rows)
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
        log, interrupts = self._open_log(share), Interrupts()
        ledger = log.ledger
        metrics = self._subject.metrics
        with interrupts.counted(), ExitStack() as stack:
            scrapes = stack.enter_context(metrics.followed()) if metrics else []
            collect(self._fleet, share, self._judging(share), log, interrupts)
            measured = ledger.next_index - share.load.warmup
            if share.load != wanted.load and measured == share.load.requests:
                ledger.cut_short.append(spent)
            row = self._write_down(share, log, list(scrapes))
        if interrupts.count:
            raise KeyboardInterrupt
        if log.failure:
            raise log.failure
        if any(effort.gave_up for effort in ledger.efforts):
            self._dead_end = f"Not sent, since {share.name} was abandoned."
        elif refusal := account_refused(ledger):
            self._dead_end = f"Not sent, since {refusal} in {share.name}."
        self._subject.tokens_spent += ledger.counts["tokens"]
        self._subject.requests_sent += ledger.next_index
        return row

    def _open_log(self, share: WorkerLoad) -> StageLog:
        blank = stage_figures(share, Ledger(), self._plan, self._label)
        return StageLog(self._run, blank, partial(self._watcher.sending, self._label, share))

    def _judging(self, share: WorkerLoad) -> Examiner | Brief:
        """Here, for what another process cannot judge and for a load too light to be disturbed."""
        is_ours = share.workload.is_synthetic
        brief = Brief(share.load.warmup, bool(share.load.rate), is_ours, self._may_overload)
        channel = self._subject.channel
        is_light = share.streams <= FEW_STREAMS and not (
            self._plan.is_distributed or share.load.speed
        )
        if is_light or not channel.is_remote or has_users_rules():
            return Examiner(brief, channel, channel.provider.config, channel.provider.secrets())
        return brief

    def _write_down(self, share: WorkerLoad, log: StageLog, scrapes: list[Scrape]) -> StageRow:
        ledger = log.ledger
        row = stage_figures(share, ledger, self._plan, self._label)
        add_to_slices(row["slices"], scrapes, ledger.started)
        problems = [*ledger.cut_short, *validity.load_problems(row)]
        if self._subject.channel.is_remote and row["failed"] < row["requests"]:
            problems += validity.client_problems(row, self._plan.max_lag_ms, ledger.efforts)
        crowding = list(validity.other_users(row, share, scrapes))
        problems += crowding
        row["valid"], row["problems"] = not problems, problems
        row["notes"] = list(validity.notes(row, share, ledger))
        if self._plan.slo:
            may_be_crowding = bool(crowding) and not row["meets_slo"]
            row["slo_in_doubt"] = may_be_crowding or slo_in_doubt(row, ledger.samples, self._plan)
        ending, reason = stage_ending(row, ledger, may_overload=self._may_overload)
        result = log.result(ending, reason, row["seconds"])
        log.close(row, result)
        self._watcher.finished(result, row)  # on a full disk, the only place for the figures
        return row

    def _skip(self, share: WorkerLoad, outcome: Outcome, reason: str) -> None:
        result = CaseResult(
            self._label, STAGE_PREFIX + share.name, outcome, reason=reason, stage=share.name
        )
        self._run.add_result(result)
        self._watcher.finished(result, None)
