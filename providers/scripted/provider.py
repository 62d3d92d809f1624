"""An instant, deterministic provider that conforms, unless a fault is switched on."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError, TransportError, suggestion
from llmconform.providers.core.exchange import FailureKind, Request, Response
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.provider import Provider
from llmconform.providers.scripted.failures import InjectedFailure, inject, requested_failure
from llmconform.providers.scripted.faults import FAULTS, MODES
from llmconform.providers.scripted.faults.turn import Server, Switch, TimedWrite
from llmconform.providers.scripted.pipeline import answer

DEFAULTS = {"context": 8192, "token_ms": 0}


class ScriptedProvider(Provider):
    is_adapter = True

    def __init__(self, config: ProviderConfig, store: ResponseStore | None = None) -> None:
        """Reads the options. Providers that share a `store` act as the models of one server."""
        model = config.model or "scripted"
        embedding_model = config.embedding_model or model
        config = replace(config, model=model, embedding_model=embedding_model)
        super().__init__(replace(config, grammar_field="grammar", regex_field="regex"))
        options = dict(config.options)
        switches = _parse_switches(options.pop("argument", ""))
        numbers = DEFAULTS | {key: _parse_number(key, value) for key, value in options.items()}
        self._server = Server(
            models=list(dict.fromkeys([model, embedding_model])),
            context=int(numbers["context"]),
            token_seconds=numbers["token_ms"] / 1000,
            store=store or ResponseStore(),
            switches=switches,
        )

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        turn = answer(self._server, request)
        failure = requested_failure(request) if turn.status == 200 else None
        if failure:
            inject(turn, failure)
        self._server.active.append(turn)
        try:
            yield Response(turn.status, turn.headers, _deliver(turn.frames, failure))
        finally:
            self._server.active.remove(turn)


async def _deliver(
    frames: list[TimedWrite], failure: InjectedFailure | None
) -> AsyncIterator[bytes]:
    """Yields the frames on a fixed schedule, so that late wake-ups do not add up."""
    clock = asyncio.get_running_loop().time
    due = clock()
    for frame in frames:
        due += frame.wait
        await asyncio.sleep(due - clock())
        yield frame.data
    if failure is InjectedFailure.CUT:
        raise TransportError(FailureKind.CUT, "the connection broke")


def _parse_switches(argument: str) -> list[Switch]:
    known = FAULTS | MODES
    names = [name.strip() for name in argument.split(",") if name.strip()]
    for name in names:
        if name not in known:
            raise SetupError(
                f"The scripted provider has no fault or mode {name!r}.{suggestion(name, known)} "
                "`llmconform serve --list-faults` lists them."
            )
    return [known[name] for name in dict.fromkeys(names)]


def _parse_number(key: str, value: object) -> float:
    if key not in DEFAULTS:
        raise SetupError(f"The scripted provider has no option {key!r}.{suggestion(key, DEFAULTS)}")
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < math.inf:
            return number
    raise SetupError(f"The option {key} must be a number, zero or more, not {value!r}.")
