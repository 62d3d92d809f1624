"""Passes an application's request on as it came, and hands the exchange to a log."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace

from aiohttp import web

from llmconform.harness.proxy.traffic_log import TrafficLog
from llmconform.providers.config.credentials import header_secrets
from llmconform.providers.errors import ApiError, TransportError
from llmconform.providers.exchange import Exchange, Failure, FailureKind, Request
from llmconform.providers.http.server import api_path, read_body, request_from
from llmconform.providers.provider import Provider, Response, record_refusal
from llmconform.providers.remote import RemoteProvider
from llmconform.providers.translation import recorded

# These describe one connection, or a compression that is undone here.
NOT_PASSED = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|proxy-.*|transfer-encoding"
    r"|content-length|(content|accept)-encoding|set-cookie"
)
HOLDS_KEY = re.compile(r"auth|key$(?<!idempotency-key)|token|secret|cookie|^sig", re.IGNORECASE)


@dataclass
class Forwarder:
    provider: Provider
    log: TrafficLog
    checks_keys: bool  # a client's key is then meant for us

    @asynccontextmanager
    async def __call__(self, incoming: web.Request) -> AsyncIterator[Response]:
        await self.log.room()
        data, provider = await read_body(incoming), self.provider
        own_keys = any(provider.secrets())
        passes_keys = not (own_keys or self.checks_keys)
        if isinstance(provider, RemoteProvider) and not provider.is_adapter:
            # A provider's own key must not open the rest of its account to a client.
            request = request_from(incoming, data, any_path=not own_keys)
            request, opening = _as_sent(provider, request, incoming, data, passes_keys)
        else:
            request = provider.with_extra_body(request_from(incoming, data))
            opening = provider.open(request)
        given = [*incoming.headers.items(), *incoming.query.items()]
        keys = {
            key for name, text in given if HOLDS_KEY.search(name) for key in header_secrets(text)
        }
        if request.endpoint is None:
            async with opening as response:
                yield replace(response, headers=_passed(response.headers))
            return
        exchange, sent = Exchange(request, started=time.time()), time.perf_counter()
        try:
            async with opening as response:
                exchange.status, exchange.headers = response.status, response.headers
                exchange.head_at, exchange.native = time.perf_counter() - sent, response.native
                reads = recorded(response.reads, exchange, sent)
                yield replace(response, headers=_passed(response.headers), reads=reads)
        except ApiError as refusal:
            record_refusal(exchange, refusal, time.perf_counter() - sent)
            raise
        except TransportError as error:
            exchange.failure = Failure(FailureKind(error.kind), str(error))
            raise
        except (asyncio.CancelledError, ConnectionError):
            exchange.failure = Failure(FailureKind.HUNG_UP, "the client hung up")
            raise
        finally:
            self.log.add(exchange, keys | provider.secrets(), bool(keys) and passes_keys)


def _as_sent(
    provider: RemoteProvider, request: Request, incoming: web.Request, data: bytes, with_keys: bool
) -> tuple[Request, AbstractAsyncContextManager[Response]]:
    """The client's own bytes and headers, under any that the provider's settings add."""
    request = replace(request, path=api_path(incoming.rel_url.raw_path_qs))
    completed = provider.with_extra_body(request)
    prepared = provider.prepare(completed)
    theirs = {
        name: value
        for name, value in _passed(incoming.headers).items()
        if (with_keys or not HOLDS_KEY.search(name)) and name not in provider.headers
    }
    body = data if prepared.body == request.encode() else prepared.body
    prepared = replace(prepared, headers=prepared.headers | theirs, body=body)
    return completed, provider.transmit(prepared)


def _passed(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if not NOT_PASSED.fullmatch(name)}
