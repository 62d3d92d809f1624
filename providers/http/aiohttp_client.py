"""Sends prepared requests with aiohttp."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from llmconform.providers.errors import TransportError
from llmconform.providers.exchange import FailureKind
from llmconform.providers.http.transport import (
    ACCEPT_ENCODING,
    Prepared,
    Route,
    StaleConnectionError,
    Transport,
    cut,
    folded,
)
from llmconform.providers.provider import Response

LONGEST_HEADER = 2**16
NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
)


class AiohttpTransport(Transport):
    def __init__(self, route: Route) -> None:
        super().__init__(route)
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=route.ssl_context),
            timeout=aiohttp.ClientTimeout(
                total=None, connect=route.connect_timeout, sock_read=route.read_timeout
            ),
            headers={"accept-encoding": ACCEPT_ENCODING},
            proxy=route.proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=LONGEST_HEADER,
            trace_configs=[trace],
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _attempt(self, prepared: Prepared) -> AsyncIterator[Response]:
        connection = {"reused": False}
        try:
            reply = await self._session.request(
                prepared.method,
                URL(prepared.url, encoded=True),  # a signature covers the path as it is
                headers=prepared.headers,
                data=prepared.body or None,
                allow_redirects=False,
                trace_request_ctx=connection,
            )
        except NEVER_CONNECTED as error:
            raise self.route.unreachable(error) from error
        except aiohttp.ClientError as error:
            if connection["reused"] and _died_silently(error):
                raise StaleConnectionError from error
            raise self._broken(error) from error
        async with reply:
            _wake_on_bad_framing(reply)
            yield Response(reply.status, folded(reply.headers.items()), self._reads(reply))

    async def _reads(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        try:
            async for data in reply.content.iter_any():
                yield data
        except (aiohttp.ClientError, HttpProcessingError) as error:
            # aiohttp raises ahead of the bytes that came with the break, and they are evidence.
            if last := reply.content._read_nowait(-1):
                yield last
            raise self._broken(error) from error

    def _broken(self, error: Exception) -> TransportError:
        if isinstance(error, aiohttp.SocketTimeoutError):
            return TransportError(FailureKind.TIMEOUT, f"silence for {self.route.read_timeout:g} s")
        if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
            reason = error.message.partition("\n")[0].rstrip(":")[:200]
            return TransportError(FailureKind.CUT, f"the reply is not valid HTTP: {reason}")
        if isinstance(error, aiohttp.ClientPayloadError):
            return TransportError(FailureKind.CUT, "the connection broke before the body ended")
        return cut(error)


def _wake_on_bad_framing(reply: aiohttp.ClientResponse) -> None:
    """At a bad chunk, aiohttp's C parser closes the connection and leaves the reader waiting."""
    protocol = reply.connection.protocol if reply.connection else None
    if protocol is None:  # the body has all come
        return
    waiting = weakref.ref(reply)  # the connection may outlive the reply by far

    def wake(closed: asyncio.Future[None] | None = None) -> None:
        if closed and not closed.cancelled():
            closed.exception()  # or asyncio would log it as never retrieved
        error, live = protocol.exception(), waiting()
        if live and isinstance(error, HttpProcessingError) and not live.content.is_eof():
            live.content.set_exception(error)

    if protocol.closed:
        protocol.closed.add_done_callback(wake)
    else:
        wake()


async def _note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
    context.trace_request_ctx["reused"] = True


def _died_silently(error: aiohttp.ClientError) -> bool:
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return isinstance(error.message, str)  # otherwise it holds the part of a head that came
    return isinstance(error, aiohttp.ClientOSError | aiohttp.ClientConnectionResetError)
