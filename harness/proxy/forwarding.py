"""Passes an application's request on as it came, and hands the exchange to a log."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace

from aiohttp import web

from llmconform.harness.proxy.traffic_log import TrafficLog
from llmconform.harness.reply import Reply
from llmconform.providers.config.credentials import names_credential, sent_secrets
from llmconform.providers.core.errors import ApiError, TransportError
from llmconform.providers.core.exchange import (
    Exchange,
    Failure,
    FailureKind,
    Read,
    Request,
    Response,
)
from llmconform.providers.provider import Provider, record_refusal
from llmconform.providers.remote import RemoteProvider
from llmconform.providers.server.app import api_path, read_body, request_from
from llmconform.providers.translation import TRUNCATED, record_reads

# These describe one connection, a compression that is undone here, or a page that was let in here.
DROPPED_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|proxy-.*|transfer-encoding"
    r"|content-length|(content|accept)-encoding|set-cookie|origin|sec-fetch-.*|access-control-.*"
)
ENDING_BYTES = 2**20  # of a stream too long to keep, in which to see how it ended
LAST_EVENTS = 20  # of those bytes, which are parsed


@dataclass
class Forwarder:
    """Opens the reply to an incoming request, and logs the exchange when it ends."""

    provider: Provider
    log: TrafficLog
    checks_keys: bool  # a client's key is then meant for the proxy

    @asynccontextmanager
    async def __call__(self, incoming: web.Request) -> AsyncIterator[Response]:
        await self.log.wait_for_capacity()
        data, provider = await read_body(incoming), self.provider
        own_keys = provider.has_credentials()
        passes_keys = not (own_keys or self.checks_keys)
        if isinstance(provider, RemoteProvider) and not provider.is_adapter:
            # A provider's own key must not open the rest of its account to a client.
            request = request_from(incoming, data, any_path=not own_keys)
            request, opener = _forward_unchanged(provider, request, incoming, data, passes_keys)
        else:
            request = provider.with_extra_body(request_from(incoming, data))
            opener = provider.open(request)
        given = [*incoming.headers.items(), *incoming.query.items()]
        has_own_key = passes_keys and any(names_credential(name) for name, _ in given)
        kept = request if request.endpoint else Request(request.path, method=request.method)
        exchange, sent = Exchange(kept, started=time.time()), time.perf_counter()
        monitor, silence = _ReplyMonitor(sent), None
        try:
            async with opener as response:
                exchange.status, exchange.headers = response.status, response.headers
                exchange.head_at, exchange.native = time.perf_counter() - sent, response.native
                reads = monitor.follow(response.reads)
                if request.endpoint:
                    reads = record_reads(reads, exchange, sent, whole=False)
                yield replace(response, headers=_forwarded_headers(response.headers), reads=reads)
            if exchange.failure is TRUNCATED:
                exchange.failure = monitor.bad_ending(exchange) or TRUNCATED
        except ApiError as refusal:
            record_refusal(exchange, refusal, time.perf_counter() - sent)
            raise
        except TransportError as error:
            exchange.failure = Failure(FailureKind(error.kind), str(error))
            raise
        except (asyncio.CancelledError, ConnectionError):
            exchange.failure = Failure(FailureKind.HUNG_UP, "the client hung up")
            silence = monitor.silence()
            raise
        except Exception as error:
            exchange.failure = Failure(FailureKind.CUT, f"the provider raised {error!r}")
            raise
        finally:
            self.log.add(exchange, sent_secrets(given) | provider.secrets(), has_own_key, silence)


@dataclass
class _ReplyMonitor:
    """Follows a reply, to tell how long the provider has been silent and how it ended."""

    waiting_since: float | None  # None while it is the application that is slow
    last_reads: deque[bytes] = field(default_factory=deque)

    async def follow(self, reads: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        self.waiting_since, size = time.perf_counter(), 0
        async for data in reads:
            self.waiting_since = None
            self.last_reads.append(data)
            size += len(data)
            while size - len(self.last_reads[0]) > ENDING_BYTES:
                size -= len(self.last_reads.popleft())
            yield data
            self.waiting_since = time.perf_counter()

    def silence(self) -> float:
        return 0.0 if self.waiting_since is None else time.perf_counter() - self.waiting_since

    def bad_ending(self, exchange: Exchange) -> Failure | None:
        """Returns the failure of a stream that ended with an error, or without its last event."""
        events = re.split(rb"\n\r?\n", b"".join(self.last_reads).rstrip())[1:][-LAST_EVENTS:]
        if not (events and Reply(exchange).streamed):  # the last event may be too long to see
            return None
        reads = [Read(None, b"\n\n".join([*events, b""]))]
        ending = Reply(replace(exchange, reads=reads, failure=None))
        if ending.error is not None:
            return Failure(FailureKind.CUT, f"the stream ended with an error: {ending.error}")
        if ending.stopped_short:
            return Failure(FailureKind.CUT, "the stream stopped unfinished")
        return None


def _forward_unchanged(
    provider: RemoteProvider, request: Request, incoming: web.Request, data: bytes, with_keys: bool
) -> tuple[Request, AbstractAsyncContextManager[Response]]:
    """Sends the client's own bytes and headers, under any that the provider's settings add."""
    request = replace(request, path=api_path(incoming.rel_url.raw_path_qs))
    completed = provider.with_extra_body(request)
    prepared = provider.prepare(completed)
    client_headers = {
        name: value
        for name, value in _forwarded_headers(incoming.headers).items()
        if (with_keys or not names_credential(name)) and name not in provider.headers
    }
    body = data if prepared.body == request.encode() else prepared.body
    prepared = replace(prepared, headers=prepared.headers | client_headers, body=body)
    return completed, provider.transmit(prepared)


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if not DROPPED_HEADERS.fullmatch(name)}
