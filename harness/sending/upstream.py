"""Serves as a gateway's upstream, and adds to each exchange the requests that arrived for it."""

import asyncio
import copy
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from llmconform.harness.reply import Reply
from llmconform.harness.rules.gateway.pairing import request_kind, similarity
from llmconform.harness.sending.access import describe_reply
from llmconform.harness.sending.sender import Connection, send_with_retries
from llmconform.providers.apis import dialect_of
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Request, Response
from llmconform.providers.core.jsonvalues import as_str
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import redact
from llmconform.providers.scripted.failures import InjectedFailure, requested_failure
from llmconform.providers.scripted.provider import ScriptedProvider
from llmconform.providers.server import create_app, listen
from llmconform.providers.translation import record_reads

INVALID_NAME = re.compile("llmconform-(no-such-model|wrong-key)")  # which cases send, to be refused
ARRIVAL_WAIT = 0.25  # seconds for one request to arrive before the next is sent
HANG_UP_AFTER = 2.0  # seconds before the client leaves a request that was ordered to hang
GRACE_PERIOD = 3.0  # seconds after that for the gateway to leave the upstream


@dataclass(eq=False)
class _Pending:
    """A client's request that is in flight, with what has arrived at the upstream for it."""

    request: Request
    arrivals: list[tuple[Exchange, asyncio.Event]] = field(default_factory=list)  # with their ends
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Upstream(Provider):
    """The scripted provider under any model name, since a gateway may rename the model.

    Nothing is added to a request to mark it, as the gateway might drop the mark or act on it. An
    arrival belongs to the most similar request that is in flight.
    """

    def __init__(self, model: str | None) -> None:
        options = {"argument": "encrypted-reasoning"}  # so that there is some to pass on
        super().__init__(ProviderConfig(kind="scripted", model=model, options=options))
        self._store = ResponseStore()  # one for all, since a retrieval names no model
        self._default = ScriptedProvider(self.config, self._store)
        self._models: dict[str, Provider] = {}
        self._pending: list[_Pending] = []
        self._send_lock = asyncio.Lock()

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        exchange, ended = Exchange(request, started=time.time()), asyncio.Event()
        if pending := self._source_of(request):
            pending.arrivals.append((exchange, ended))
            pending.arrived.set()
        began = time.perf_counter()
        try:
            async with self._model_for(request).open(request) as response:
                exchange.status, exchange.headers = response.status, response.headers
                exchange.head_at = time.perf_counter() - began
                yield replace(response, reads=record_reads(response.reads, exchange, began))
        except (asyncio.CancelledError, ConnectionError):
            exchange.failure = Failure(FailureKind.HUNG_UP, "the gateway hung up")
            raise
        finally:
            ended.set()

    @asynccontextmanager
    async def expecting(self, request: Request) -> AsyncIterator[_Pending]:
        """Registers a request. They go one at a time, in case the gateway makes two alike."""
        async with self._send_lock:
            if self._pending:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._pending[-1].arrived.wait(), ARRIVAL_WAIT)
            self._pending.append(pending := _Pending(request))
        try:
            yield pending
        finally:
            pending.arrived.set()
            self._pending.remove(pending)

    def reassign_arrivals(self, pending: _Pending, exchange: Exchange) -> None:
        """Swaps the arrivals of equal requests that overtook each other, going by the answers."""
        others = (other for other in self._pending if other is not pending)
        equals = [other for other in others if similarity(other.request, pending.request) == 1]
        if not equals:
            return
        answer = _output(exchange)
        for holder in (pending, *equals):
            if any(_output(arrival) == answer for arrival, _ in holder.arrivals):
                pending.arrivals, holder.arrivals = holder.arrivals, pending.arrivals
                return

    def _source_of(self, request: Request) -> _Pending | None:
        """Returns the most similar request in flight, preferring those not yet answered."""
        if len(self._pending) < 2:
            return next(iter(self._pending), None)

        def rank(pending: _Pending) -> tuple[bool, float]:
            score = similarity(pending.request, request)
            answered = [each for each, _ in pending.arrivals if (each.status or 0) < 400]
            lacks_it = all(similarity(pending.request, each.request) < score for each in answered)
            return lacks_it, score

        return max(self._pending, key=rank)

    def _model_for(self, request: Request) -> Provider:
        name = as_str(request.params.get("model"))
        if not name or INVALID_NAME.search(name):
            return self._default
        if name not in self._models:
            self._models[name] = ScriptedProvider(replace(self.config, model=name), self._store)
        return self._models[name]


class Gateway(Provider):
    """A started provider whose exchanges gain their `upstream`."""

    def __init__(self, inner: Provider, upstream: Upstream) -> None:
        super().__init__(inner.config)
        self._inner, self._upstream = inner, upstream
        self.transport = inner.transport
        self._short_timeout = copy.copy(inner)
        timeout = min(HANG_UP_AFTER, inner.config.timeout)
        self._short_timeout.config = replace(inner.config, timeout=timeout)

    def secrets(self) -> set[str]:
        return self._inner.secrets()

    def open(self, request: Request) -> AbstractAsyncContextManager[Response]:
        return self._inner.open(request)

    async def send(
        self, request: Request, *, until: Callable[[bytes], bool] | None = None
    ) -> Exchange:
        hangs_up = requested_failure(request) in (InjectedFailure.HANG, InjectedFailure.CRAWL)
        provider = self._short_timeout if hangs_up else self._inner
        async with self._upstream.expecting(request) as pending:
            exchange = await provider.send(request, until=until)
            self._upstream.reassign_arrivals(pending, exchange)
            if hangs_up and exchange.failure and exchange.failure.kind is FailureKind.TIMEOUT:
                exchange.failure = Failure(FailureKind.HUNG_UP, "the client hung up")
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_PERIOD if hangs_up else 0):
                    for _, ended in pending.arrivals:
                        await ended.wait()
        secrets = self.secrets() | {request.api_key or ""}
        exchange.upstream = [
            redact(_snapshot(arrival, hangs_up and not ended.is_set()), secrets)
            for arrival, ended in pending.arrivals
        ]
        return exchange


@asynccontextmanager
async def serve_upstream(port: int, model: str | None) -> AsyncIterator[Upstream]:
    upstream = Upstream(model)
    app = create_app(upstream)
    app.middlewares.append(_refuse_wrong_key)
    async with listen(app, port=port):
        yield upstream


async def through_gateway(
    connections: list[Connection], upstream: Upstream, port: int
) -> list[Connection]:
    """Wraps each provider in a Gateway. Raises SetupError if one does not lead to `upstream`."""
    gateways = {one.provider: Gateway(one.provider, upstream) for one in connections}
    for one in connections:
        gateway, capabilities = gateways[one.provider], one.capabilities
        unique = {"role": "user", "content": f"Say hello. It is {time.time_ns()}."}  # for a cache
        body = {"model": gateway.config.model, "messages": [unique], **capabilities.limit(16)}
        exchange = await send_with_retries(
            partial(gateway.send, capabilities.request(body)), gateway.config
        )
        if not any(request_kind(arrival.request) for arrival in exchange.upstream or []):
            raise SetupError(
                f"A request to {one.label} ({describe_reply(Reply(exchange))}) never reached the "
                f"upstream. Route the model {gateway.config.model!r} to http://127.0.0.1:{port}/v1."
            )
    return [replace(one, provider=gateways[one.provider]) for one in connections]


def _output(exchange: Exchange) -> list[tuple[str, list[str]]]:
    return [(c.text, [call.arguments for call in c.calls]) for c in Reply(exchange).choices]


def _snapshot(arrival: Exchange, is_still_open: bool) -> Exchange:
    still_open = Failure(FailureKind.TIMEOUT, f"connection was still open {GRACE_PERIOD:g} s later")
    failure = still_open if is_still_open else arrival.failure
    return replace(arrival, reads=list(arrival.reads), failure=failure)


@web.middleware
async def _refuse_wrong_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuses the cases' wrong key, since a proxy may leave that to its upstream."""
    if any(map(INVALID_NAME.search, request.headers.values())):
        refusal = ApiError("The API key is wrong.", status=401, code="invalid_api_key")
        return web.json_response(dialect_of(Request(request.path)).error_body(refusal), status=401)
    return await handler(request)
