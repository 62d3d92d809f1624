"""The workers that send a stage's load: in this process, in others, or on a Ray cluster."""

import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Protocol

from llmconform.harness.bench.workers.worker import Worker
from llmconform.harness.signals import leave_stops_to_parent
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError

SILENCE_SECONDS = 60  # after which a worker counts as lost


class WorkerLostError(Exception):
    """It died, or stopped answering."""


class Handle(Protocol):
    """A worker, wherever it runs."""

    name: str

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Begins a call. What it returns waits for the answer, or raises WorkerLostError."""

    def close(self) -> None: ...


class LocalHandle:
    name = "this process"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        return partial(self._worker.answer, method, *arguments)

    def close(self) -> None:
        self._worker.close()


class ProcessHandle:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=[other_end], daemon=True)
        self._process.start()
        other_end.close()
        self.name = f"process {self._process.pid}"

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        with suppress(OSError):  # the wait reports it
            self._pipe.send((method, *arguments))
        return self._wait

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _wait(self) -> Any:
        try:
            if self._pipe.poll(SILENCE_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError) as error:
            raise WorkerLostError("it died") from error
        raise WorkerLostError(f"it was silent for {SILENCE_SECONDS} s")


def _serve(pipe: Connection) -> None:
    leave_stops_to_parent()
    worker = Worker()
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            pipe.send(worker.answer(*pipe.recv()))


class Fleet:
    """Calls workers all at once, and goes on without those that are lost."""

    def __init__(self, handles: list[Handle]) -> None:
        self.handles = handles
        self._lost: list[str] = []

    def take_losses(self) -> list[str]:
        """A sentence for each worker lost since the last call."""
        lost, self._lost = self._lost, []
        return lost

    def aim(self, config: ProviderConfig) -> None:
        self.call("aim", dict.fromkeys(self.handles, (config,)))

    def call(self, method: str, arguments: dict[Handle, tuple[Any, ...]]) -> dict[Handle, Any]:
        waits = {h: h.ask(method, *given) for h, given in arguments.items() if h in self.handles}
        answers = {}
        for handle, answer in waits.items():
            try:
                answers[handle] = answer()
            except WorkerLostError as error:
                self._lost.append(f"The worker in {handle.name} was lost: {error}.")
                self.handles.remove(handle)
                handle.close()
        for handle, answer in answers.items():
            if isinstance(answer, SetupError):
                place = "" if isinstance(handle, LocalHandle) else f"In {handle.name}: "
                raise SetupError(f"{place}{answer}")
        return answers

    def close(self) -> None:
        for handle in self.handles:
            handle.close()
