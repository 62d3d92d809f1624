"""Stands behind a gateway as its upstream, and gives each exchange what arrived there for it."""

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
from llmconform.harness.sending.connect import Connection, what_came
from llmconform.harness.sending.retry import send_patiently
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
from llmconform.providers.server.app import create_app
from llmconform.providers.server.listener import listen
from llmconform.providers.translation import recorded

INVENTED = re.compile("llmconform-(no-such-model|wrong-key)")  # by the cases, to be refused
HEAD_START = 0.25  # seconds for one request to arrive before the next is sent
PATIENCE = 2.0  # seconds before the client leaves a request that was ordered to hang
GRACE = 3.0  # and then for the gateway to leave the upstream


@dataclass(eq=False)
class _Trip:
    """A client's request, on its way."""

    request: Request
    arrivals: list[tuple[Exchange, asyncio.Event]] = field(default_factory=list)  # and its end
    heard_of: asyncio.Event = field(default_factory=asyncio.Event)


class Upstream(Provider):
    """The scripted provider under any model name, since a gateway may rename the model.

    Nothing is added to a request to mark it, as the gateway might drop the mark or act on it. An
    arrival belongs to the most similar request that is on its way.
    """

    def __init__(self, model: str | None) -> None:
        super().__init__(ProviderConfig(kind="scripted", model=model))
        self._store = ResponseStore()  # one for all, since a retrieval names no model
        self._usual = ScriptedProvider(self.config, self._store)
        self._models: dict[str, Provider] = {}
        self._trips: list[_Trip] = []
        self._setting_off = asyncio.Lock()

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        exchange, ended = Exchange(request, started=time.time()), asyncio.Event()
        if trip := self._trip_of(request):
            trip.arrivals.append((exchange, ended))
            trip.heard_of.set()
        began = time.perf_counter()
        try:
            async with self._model_for(request).open(request) as response:
                exchange.status, exchange.headers = response.status, response.headers
                exchange.head_at = time.perf_counter() - began
                yield replace(response, reads=recorded(response.reads, exchange, began))
        except (asyncio.CancelledError, ConnectionError):
            exchange.failure = Failure(FailureKind.HUNG_UP, "the gateway hung up")
            raise
        finally:
            ended.set()

    @asynccontextmanager
    async def expecting(self, request: Request) -> AsyncIterator[_Trip]:
        """Lets requests set off one at a time, for when the gateway makes two of them alike."""
        async with self._setting_off:
            if self._trips:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._trips[-1].heard_of.wait(), HEAD_START)
            self._trips.append(trip := _Trip(request))
        try:
            yield trip
        finally:
            trip.heard_of.set()
            self._trips.remove(trip)

    def settle(self, trip: _Trip, exchange: Exchange) -> None:
        """Equal requests may overtake each other, and then only the answers tell them apart."""
        twins = [
            t for t in self._trips if t is not trip and similarity(t.request, trip.request) == 1
        ]
        if not twins:
            return
        answer = _said(exchange)
        for holder in (trip, *twins):
            if any(_said(arrival) == answer for arrival, _ in holder.arrivals):
                trip.arrivals, holder.arrivals = holder.arrivals, trip.arrivals
                return

    def _trip_of(self, request: Request) -> _Trip | None:
        if len(self._trips) < 2:
            return next(iter(self._trips), None)

        def claim(trip: _Trip) -> tuple[bool, float]:
            score = similarity(trip.request, request)
            answered = [each for each, _ in trip.arrivals if (each.status or 0) < 400]
            lacks_it = all(similarity(trip.request, each.request) < score for each in answered)
            return lacks_it, score

        return max(self._trips, key=claim)

    def _model_for(self, request: Request) -> Provider:
        name = as_str(request.params.get("model"))
        if not name or INVENTED.search(name):
            return self._usual
        if name not in self._models:
            self._models[name] = ScriptedProvider(replace(self.config, model=name), self._store)
        return self._models[name]


class Gateway(Provider):
    """A started provider whose exchanges gain their `upstream`."""

    def __init__(self, inner: Provider, upstream: Upstream) -> None:
        super().__init__(inner.config)
        self._inner, self._upstream = inner, upstream
        self._impatient = copy.copy(inner)
        self._impatient.config = replace(inner.config, timeout=min(PATIENCE, inner.config.timeout))

    def secrets(self) -> set[str]:
        return self._inner.secrets()

    def open(self, request: Request) -> AbstractAsyncContextManager[Response]:
        return self._inner.open(request)

    async def send(
        self, request: Request, *, until: Callable[[bytes], bool] | None = None
    ) -> Exchange:
        leaves = requested_failure(request) in (InjectedFailure.HANG, InjectedFailure.CRAWL)
        async with self._upstream.expecting(request) as trip:
            exchange = await (self._impatient if leaves else self._inner).send(request, until=until)
            self._upstream.settle(trip, exchange)
            if leaves and exchange.failure and exchange.failure.kind is FailureKind.TIMEOUT:
                exchange.failure = Failure(FailureKind.HUNG_UP, "the client hung up")
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE if leaves else 0):
                    for _, ended in trip.arrivals:
                        await ended.wait()
        secrets = self.secrets() | {request.api_key or ""}
        exchange.upstream = [
            redact(_as_it_stands(arrival, leaves and not ended.is_set()), secrets)
            for arrival, ended in trip.arrivals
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
    """Raises SetupError for a provider that does not lead to `upstream`."""
    gateways = {one.provider: Gateway(one.provider, upstream) for one in connections}
    for one in connections:
        gateway, capabilities = gateways[one.provider], one.capabilities
        unique = {"role": "user", "content": f"Say hello. It is {time.time_ns()}."}  # for a cache
        body = {"model": gateway.config.model, "messages": [unique], **capabilities.limit(16)}
        exchange = await send_patiently(
            partial(gateway.send, capabilities.request(body)), gateway.config
        )
        if not any(request_kind(arrival.request) for arrival in exchange.upstream or []):
            raise SetupError(
                f"A request to {one.label} ({what_came(Reply(exchange))}) never reached the "
                f"upstream. Route the model {gateway.config.model!r} to http://127.0.0.1:{port}/v1."
            )
    return [replace(one, provider=gateways[one.provider]) for one in connections]


def _said(exchange: Exchange) -> list[tuple[str, list[str]]]:
    return [(c.text, [call.arguments for call in c.calls]) for c in Reply(exchange).choices]


def _as_it_stands(arrival: Exchange, outstayed: bool) -> Exchange:
    still_open = Failure(FailureKind.TIMEOUT, f"connection was still open {GRACE:g} s later")
    failure = still_open if outstayed else arrival.failure
    return replace(arrival, reads=list(arrival.reads), failure=failure)


@web.middleware
async def _refuse_wrong_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A proxy may leave the checking of keys to its upstream."""
    if any(map(INVENTED.search, request.headers.values())):
        refusal = ApiError("The API key is wrong.", status=401, code="invalid_api_key")
        return web.json_response(dialect_of(Request(request.path)).error_body(refusal), status=401)
    return await handler(request)
