"""Runs one stage across the workers, spooling their raw records to disk as they come."""

import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic, time
from typing import NamedTuple

from llmconform.harness.bench.load.driver import ClientCost, WorkerLoad, WorkerNews
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.load.workers import Fleet, Handle
from llmconform.harness.signals import on_stop, restore
from llmconform.providers.errors import SetupError


class StageProgress(NamedTuple):
    """How far a stage has come."""

    seconds: float
    finished: int
    failed: int
    in_flight: int


class Spool:
    """Its file has no name, since replies are not yet redacted, and vanishes with the process."""

    def __init__(self, folder: Path) -> None:
        try:
            self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from error
        self.count = 0
        self.error: OSError | None = None

    def add(self, records: list[bytes]) -> None:
        if self.error is None:
            try:
                self._file.writelines(records)
                self._file.flush()
                self.count += len(records)
            except OSError as error:
                self.error = error

    def drain(self) -> Generator[Record]:
        """Every record that was written whole. Afterwards the disk space is free again."""
        try:
            with open(self._file.fileno(), "rb", closefd=False) as reader:
                reader.seek(0)
                for _ in range(self.count):
                    yield pickle.load(reader)
        finally:
            with suppress(OSError):  # closing tries once more to write what a full disk refused
                self._file.close()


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


@dataclass
class StageOutcome:
    """How a stage went, apart from its requests."""

    started: float  # Unix time
    workers: int
    efforts: list[ClientCost] = field(default_factory=list)
    lost_workers: int = 0
    cut_short: list[str] = field(default_factory=list)  # why, in sentences


def collect(
    fleet: Fleet,
    whole: WorkerLoad,
    spool: Spool,
    interrupts: Interrupts,
    show: Callable[[StageProgress], None],
) -> StageOutcome:
    """Returns once every worker has finished, been stopped or been lost."""
    handles = fleet.handles[: whole.load.concurrency]
    shares = {h: (replace(whole, worker=n, workers=len(handles)),) for n, h in enumerate(handles)}
    fleet.call("prepare", dict(shares))
    course, began = StageOutcome(time(), len(handles)), monotonic()
    busy = list(fleet.call("start", dict.fromkeys(handles, ())))
    latest: dict[Handle, WorkerNews] = {}
    while busy:
        batches: dict[Handle, WorkerNews] = fleet.call("batch", dict.fromkeys(busy, ()))
        for batch in batches.values():
            spool.add(batch.records)
        latest |= batches
        busy = [handle for handle, batch in batches.items() if batch.effort is None]
        failed = sum(batch.failed for batch in latest.values())
        show(
            StageProgress(
                monotonic() - began, spool.count, failed, sum(latest[h].in_flight for h in busy)
            )
        )
        if interrupts.count or spool.error:
            fleet.call("stop", dict.fromkeys(busy, ()))
    course.efforts = [batch.effort for batch in latest.values() if batch.effort]
    course.cut_short = fleet.take_losses()
    course.lost_workers = len(course.cut_short)
    if gave_up := next((effort.gave_up for effort in course.efforts if effort.gave_up), None):
        course.cut_short.append(f"The stage was abandoned: {gave_up.rstrip('.')}.")
    if spool.error:
        course.cut_short.append(f"Replies could not be spooled to disk: {spool.error.strerror}.")
    if interrupts.count:
        course.cut_short.append("The stage was interrupted, and replies in flight were dropped.")
    return course
