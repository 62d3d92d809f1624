"""An examiner in a process of its own, where judging never holds up the loop that keeps time."""

import pickle
import subprocess
import sys
from typing import IO, Any, cast

from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.measure.examiner import Brief, ReplyTally
from llmconform.providers.core.errors import SetupError

PROGRAM = "llmconform.harness.bench.workers.examiner_main"


class ExaminerProcess:
    """Speaks pickles over pipes. `multiprocessing` lets no worker process have children."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def begin(self, brief: Brief, channel: Channel) -> None:
        provider = channel.provider
        self._ask((brief, provider.config, provider.secrets(), channel.may_translate, sys.path))

    def examine(self, parcels: list[bytes]) -> ReplyTally:
        return self._ask(parcels) if parcels else ReplyTally()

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
