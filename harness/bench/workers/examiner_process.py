"""An examiner in a process of its own, where judging never holds up the loop that keeps time."""

import gc
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import IO, Any, cast

from llmconform.harness.bench.load.channel import channel_for
from llmconform.harness.bench.measure.examiner import Brief, Examiner, ReplyTally
from llmconform.harness.signals import leave_stops_to_parent
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.errors import SetupError
from llmconform.providers.registry import create_provider

NICENESS = 10  # on a shared core the sender goes first, yet a busy machine does not starve this


class ExaminerProcess:
    """Speaks pickles over pipes. `multiprocessing` lets no worker process have children."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def begin(self, brief: Brief, config: ProviderConfig) -> None:
        self._ask((brief, config, sys.path))

    def examine(self, records: list[bytes]) -> ReplyTally:
        return self._ask(records) if records else ReplyTally()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _ask(self, message: object) -> Any:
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


def _serve() -> None:
    leave_stops_to_parent()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    gc.freeze()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent is gone
        while True:
            answer: object = None
            try:
                match pickle.load(questions):
                    case tuple((brief, config, path)):
                        sys.path[:] = path  # a provider may be the user's own class
                        examiner = Examiner(brief, channel_for(create_provider(config)))
                    case list(records):
                        answer = examiner.examine(records)
            except SetupError as error:
                answer = SetupError(str(error))
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)  # nothing is left to flush to


if __name__ == "__main__":
    _serve()
