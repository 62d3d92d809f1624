"""What runs in an examiner's own process. It imports no network code, which keeps it small."""

import os
import pickle
import sys
from contextlib import suppress

from llmconform.harness.bench.load.garbage import few_collections
from llmconform.harness.bench.load.record import Unpacker
from llmconform.harness.bench.measure.examiner import Examiner
from llmconform.harness.signals import leave_stops_to_parent
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError

NICENESS = 15  # on a shared core the sender goes first, yet a busy machine does not starve this


def _translating(config: ProviderConfig) -> Unpacker:
    from llmconform.harness.bench.load.channel import channel_for
    from llmconform.providers.registry import create_provider

    return channel_for(create_provider(config))


def _serve() -> None:
    leave_stops_to_parent()
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    parent_gone = suppress(EOFError, BrokenPipeError, pickle.UnpicklingError)
    with parent_gone, few_collections():
        while True:
            answer: object = None
            try:
                match pickle.load(questions):
                    case tuple((brief, config, secrets, may_translate, path)):
                        sys.path[:] = path  # a provider may be the user's own class
                        unpacker = _translating(config) if may_translate else Unpacker()
                        examiner = Examiner(brief, unpacker, config, secrets)
                    case list(parcels):
                        answer = examiner.examine(parcels)
                        parcels.clear()  # before the next are read
            except SetupError as error:
                answer = SetupError(str(error))
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)  # nothing is left to flush to


if __name__ == "__main__":
    _serve()
