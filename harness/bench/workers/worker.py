"""Sends one share of a stage at a time, and has its replies judged as they come."""

from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from llmconform.harness.bench.load.channel import Channel, channel_for
from llmconform.harness.bench.load.clock import precise_loop
from llmconform.harness.bench.load.driver import Driver, WorkerLoad, WorkerNews
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.measure.condensed import read_briefly
from llmconform.harness.bench.measure.examiner import Brief, ReplyTally
from llmconform.harness.bench.workers.examiner_process import ExaminerProcess
from llmconform.harness.reply import Reply
from llmconform.harness.sending.loop_thread import Background
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.registry import create_provider

BATCH_SECONDS = 0.2


class WorkerBatch(NamedTuple):
    news: WorkerNews
    tally: ReplyTally | None  # of the records, which are then left out of the news


class Worker:
    """Each stage calls `prepare`, `start`, and then `batch` until the news has the effort."""

    _channel: Channel
    _driver: Driver
    _running: Future[None]

    def __init__(self, background: Background | None = None) -> None:
        self._background = background or Background(precise_loop())
        self._examiner: ExaminerProcess | None = None
        self._judges = False

    def use(self, channel: Channel) -> None:
        self._channel = channel

    def answer(self, method: str, *arguments: Any) -> Any:
        """Returns a SetupError in place of raising it, so that it reaches the user as it is."""
        try:
            return getattr(self, method)(*arguments)
        except SetupError as error:
            return error

    def aim(self, config: ProviderConfig) -> None:
        """Keys are read from this worker's own environment, and never sent to it."""
        provider = create_provider(config)
        provider.secrets()  # a missing variable stops us here
        self.use(channel_for(provider))

    def prepare(self, share: WorkerLoad, brief: Brief | None) -> None:
        """Without a brief, it hands its records over unjudged."""
        self._judges = brief is not None
        if brief is not None:
            self._examiner = self._examiner or ExaminerProcess()
            self._examiner.begin(brief, self._channel)
        self._driver = Driver(share, self._channel, self._read)
        self._background.run(self._driver.prepare())

    def start(self) -> None:
        self._running = self._background.submit(self._driver.run())

    def batch(self) -> WorkerBatch:
        if wait([self._running], 0 if self._driver.is_behind else BATCH_SECONDS).done:
            self._running.result()
        news = self._driver.batch()
        if not (self._judges and self._examiner):
            return WorkerBatch(news, None)
        return WorkerBatch(replace(news, parcels=[]), self._examiner.examine(news.parcels))

    def stop(self) -> None:
        self._background.run(self._driver.stop())

    def close(self) -> None:
        if self._examiner:
            self._examiner.close()

    def _read(self, record: Record) -> Reply:
        return read_briefly(self._channel, [record])[0]
