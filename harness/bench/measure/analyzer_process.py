"""Runs a `ReplyAnalyzer` in a process of its own, where it cannot hold up the event loop.

That process runs this module, which therefore imports no network code unless it must translate.
"""

import os
import pickle
import sys
from contextlib import suppress
from typing import IO, Any, cast

from llmconform.harness.bench.load.garbage import few_collections
from llmconform.harness.bench.load.record import Unpacker
from llmconform.harness.bench.measure.analyzer import AnalysisOptions, ReplyAnalyzer, StageTotals
from llmconform.harness.signals import ignore_stop_signals
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError

NICENESS = 15  # on a shared core the sender goes first, yet a busy machine does not starve this


class AnalyzerProcess:
    """Starts the process, and exchanges pickles with it over pipes.

    It uses `subprocess`, since `multiprocessing` lets no worker process have children.
    """

    def __init__(self) -> None:
        import subprocess  # here, since the analyzer's own process does without it

        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def begin_stage(
        self, options: AnalysisOptions, config: ProviderConfig, secrets: set[str], translate: bool
    ) -> None:
        self._call((options, config, secrets, translate, sys.path))

    def analyze(self, batches: list[bytes]) -> StageTotals:
        return self._call(batches) if batches else StageTotals()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, message: object) -> Any:
        pipe_in, pipe_out = cast(list[IO[bytes]], [self._process.stdin, self._process.stdout])
        try:
            pickle.dump(message, pipe_in, pickle.HIGHEST_PROTOCOL)
            pipe_in.flush()
            answer = pickle.load(pipe_out)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise SetupError("The process that judges the replies died.") from error
        if isinstance(answer, SetupError):
            raise answer
        return answer


def _translating_unpacker(config: ProviderConfig) -> Unpacker:
    from llmconform.harness.bench.load.channel import channel_for
    from llmconform.providers.registry import create_provider

    return channel_for(create_provider(config))


def _serve() -> None:
    """Answers the calls of an `AnalyzerProcess`, until the parent process is gone."""
    ignore_stop_signals()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    calls, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), few_collections():
        while True:
            answer: object = None
            try:
                match pickle.load(calls):
                    case tuple((options, config, secrets, translate, path)):
                        sys.path[:] = path  # a provider may be the user's own class
                        unpacker = _translating_unpacker(config) if translate else Unpacker()
                        analyzer = ReplyAnalyzer(options, unpacker, secrets)
                    case list(batches):
                        answer = analyzer.analyze(batches)
                        batches.clear()  # before the next are read
            except SetupError as error:
                answer = SetupError(str(error))
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)  # nothing is left to flush to


if __name__ == "__main__":
    _serve()
