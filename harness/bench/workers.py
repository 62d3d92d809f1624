"""The workers that send a stage's load: in this process, in others, or on a Ray cluster."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

from llmconform.harness.bench.load.channel import Channel, channel_for
from llmconform.harness.bench.load.driver import Driver, WorkerUpdate
from llmconform.harness.bench.load.sockets import precise_loop
from llmconform.harness.bench.measure.analyzer import AnalysisOptions, AnalyzerProcess, StageTotals
from llmconform.harness.bench.workload.plan import WorkerLoad
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.signals import ignore_stop_signals
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.registry import create_provider

UPDATE_SECONDS = 0.2
TIMEOUT_SECONDS = 60  # after which a silent worker counts as lost


class Worker:
    """Sends its part of one stage at a time, and has the replies analyzed as they come.

    For each stage, call `prepare`, `start`, and then `update` until an update has the cost.
    The worker in the main process is its own `WorkerHandle`.
    """

    name = "this process"
    channel: Channel
    _driver: Driver
    _running: Future[None]

    def __init__(self, background: LoopThread | None = None) -> None:
        self._background = background or LoopThread(precise_loop())
        self._analyzer: AnalyzerProcess | None = None
        self._analyzes = False

    def call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        return partial(self.dispatch, method, *arguments)

    def dispatch(self, method: str, *arguments: Any) -> Any:
        """Calls a method. A SetupError is returned, so that it reaches the user as it is."""
        try:
            return getattr(self, method)(*arguments)
        except SetupError as error:
            return error

    def set_target(self, config: ProviderConfig) -> None:
        """Creates the provider, with keys from this worker's own environment."""
        provider = create_provider(config)
        provider.secrets()  # a missing variable stops us here
        self.channel = channel_for(provider)

    def prepare(self, stage: WorkerLoad, options: AnalysisOptions | None) -> None:
        """Gets ready for a stage. Without `options`, the caller will analyze the records."""
        self._analyzes = options is not None
        if options is not None:
            provider = self.channel.provider
            config = provider.config if self.channel.may_translate else None
            self._analyzer = self._analyzer or AnalyzerProcess()
            self._analyzer.begin_stage(options, provider.secrets(), config)
        self._driver = Driver(stage, self.channel)
        self._background.run(self._driver.prepare())

    def start(self) -> None:
        self._running = self._background.submit(self._driver.run())

    def update(self) -> tuple[WorkerUpdate, StageTotals]:
        """Waits a moment, and returns the new records either in the update or as totals."""
        if wait([self._running], 0 if self._driver.has_backlog else UPDATE_SECONDS).done:
            self._running.result()
        update = self._driver.update()
        if self._analyzes and self._analyzer:
            return update._replace(batches=[]), self._analyzer.analyze(update.batches)
        return update, StageTotals()

    def stop(self) -> None:
        self._background.run(self._driver.stop())

    def close(self) -> None:
        if self._analyzer:
            self._analyzer.close()


class WorkerLostError(Exception):
    """Raised when a worker has died, or has stopped answering."""


class WorkerHandle(Protocol):
    """Calls one worker, wherever it runs."""

    name: str

    def call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Starts a call. Returns a function that gives its answer, or raises WorkerLostError."""

    def close(self) -> None: ...


class ProcessHandle:
    """Starts a worker in another process, and calls it over a pipe."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=[other_end], daemon=True)
        self._process.start()
        other_end.close()
        self.name = f"process {self._process.pid}"

    def call(self, method: str, *arguments: Any) -> Callable[[], Any]:
        with suppress(OSError):  # the wait reports it
            self._pipe.send((method, *arguments))
        return self._wait

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _wait(self) -> Any:
        try:
            if self._pipe.poll(TIMEOUT_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError) as error:
            raise WorkerLostError("it died") from error
        raise WorkerLostError(f"it was silent for {TIMEOUT_SECONDS} s")


def _serve(pipe: Connection) -> None:
    ignore_stop_signals()
    worker = Worker()
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            pipe.send(worker.dispatch(*pipe.recv()))


class WorkerPool:
    """Calls workers all at once, and goes on without those that are lost."""

    def __init__(self, handles: list[WorkerHandle]) -> None:
        self.handles = handles
        self._failures: list[str] = []

    def pop_failures(self) -> list[str]:
        """Returns a sentence for each worker that was lost since the last call."""
        failures, self._failures = self._failures, []
        return failures

    def set_target(self, config: ProviderConfig) -> None:
        self.call("set_target", dict.fromkeys(self.handles, (config,)))

    def call(
        self, method: str, arguments: dict[WorkerHandle, tuple[Any, ...]]
    ) -> dict[WorkerHandle, Any]:
        """Calls a method of these workers, each with its arguments, and returns their answers."""
        waits = {h: h.call(method, *given) for h, given in arguments.items() if h in self.handles}
        answers = {}
        for handle, answer in waits.items():
            try:
                answers[handle] = answer()
            except WorkerLostError as error:
                self._failures.append(f"The worker in {handle.name} was lost: {error}.")
                self.handles.remove(handle)
                handle.close()
        for handle, answer in answers.items():
            if isinstance(answer, SetupError):
                place = "" if isinstance(handle, Worker) else f"In {handle.name}: "
                raise SetupError(f"{place}{answer}")
        return answers

    def close(self) -> None:
        for handle in self.handles:
            handle.close()
