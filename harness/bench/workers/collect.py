"""Runs one stage across the workers, and passes on what they find as it comes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import monotonic, time
from typing import NamedTuple, Protocol

from llmconform.harness.bench.load.driver import WorkerLoad, WorkerNews
from llmconform.harness.bench.measure.examiner import Brief, Examiner, ReplyTally
from llmconform.harness.bench.measure.ledger import Ledger
from llmconform.harness.bench.workers.fleet import Fleet, Handle
from llmconform.harness.bench.workers.worker import WorkerBatch
from llmconform.harness.signals import on_stop, restore
from llmconform.providers.core.errors import SetupError


class StageProgress(NamedTuple):
    """How far a stage has come."""

    seconds: float
    finished: int
    failed: int
    in_flight: int


@dataclass
class Interrupts:
    """Counts Ctrl-C and its like, so that a stage can end in good order."""

    count: int = 0

    @contextmanager
    def counted(self) -> Iterator[None]:
        def note() -> None:
            self.count += 1

        before = on_stop(note) if threading.current_thread() is threading.main_thread() else {}
        try:
            yield
        finally:
            restore(before)


class StageListener(Protocol):
    """Takes a stage's results as they come."""

    ledger: Ledger
    failure: SetupError | None  # why it can take no more

    def add(self, tally: ReplyTally) -> None: ...

    def show(self, progress: StageProgress) -> None: ...


def collect(
    fleet: Fleet,
    whole: WorkerLoad,
    judging: Examiner | Brief,
    listener: StageListener,
    interrupts: Interrupts,
) -> None:
    """Returns once every worker has finished, been stopped or been lost.

    Given a brief, each worker has its own replies judged. An examiner judges them all here.
    """
    handles, ledger = fleet.handles[: whole.load.concurrency], listener.ledger
    brief = judging if isinstance(judging, Brief) else None
    shares = (replace(whole, worker=n, workers=len(handles)) for n in range(len(handles)))
    fleet.call("prepare", {h: (share, brief) for h, share in zip(handles, shares, strict=True)})
    ledger.started, ledger.workers, began = time(), len(handles), monotonic()
    busy = list(fleet.call("start", dict.fromkeys(handles, ())))
    latest: dict[Handle, WorkerNews] = {}
    while busy and interrupts.count < 2:
        batches: dict[Handle, WorkerBatch] = fleet.call("batch", dict.fromkeys(busy, ()))
        for handle, (news, tally) in batches.items():
            if isinstance(judging, Examiner):
                tally = judging.examine(news.parcels)
            listener.add(tally or ReplyTally())
            latest[handle] = news
        busy = [handle for handle in batches if latest[handle].effort is None]
        in_flight = sum(latest[handle].in_flight for handle in busy)
        finished, failed = ledger.counts["requests"], ledger.samples.errors.total()
        listener.show(StageProgress(monotonic() - began, finished, failed, in_flight))
        if interrupts.count or listener.failure:
            fleet.call("stop", dict.fromkeys(busy, ()))
    ledger.efforts = [news.effort for news in latest.values() if news.effort]
    ledger.details += fleet.take_losses()
    ledger.lost_workers = len(ledger.details)
    ledger.cut_short += ["A worker was lost."] * ledger.lost_workers
    if gave_up := next((effort.gave_up for effort in ledger.efforts if effort.gave_up), None):
        ledger.cut_short.append("The stage was abandoned.")
        ledger.details.append(gave_up if gave_up.endswith((".", "?")) else f"{gave_up}.")
    if listener.failure:
        ledger.cut_short.append("The stage was stopped, since its results could not be written.")
    if interrupts.count:
        ledger.cut_short.append("The stage was interrupted, and replies in flight were dropped.")
