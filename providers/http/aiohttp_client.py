"""Sends prepared requests with aiohttp.

httpx, which the vendors' SDKs use, could do this too, but `serve` then takes more than twice the
CPU time for each event at 256 streams.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import FailureKind, Response
from llmconform.providers.http import policy
from llmconform.providers.http.transport import HttpConnection, Prepared, Route

CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
)


class AiohttpConnection(HttpConnection):
    def __init__(self, route: Route) -> None:
        self.route = route
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._note_reuse)
        timeout = aiohttp.ClientTimeout(connect=route.connect_timeout, sock_read=route.read_timeout)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=route.ssl_context),
            timeout=timeout,
            headers={"accept-encoding": policy.ACCEPT_ENCODING},
            proxy=route.proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=policy.MAX_HEAD_BYTES,
            trace_configs=[trace],
            middlewares=[_send_once],
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def send(self, prepared: Prepared) -> AsyncIterator[Response]:
        self.reused = False
        try:
            reply = await self._session.request(
                prepared.method,
                URL(prepared.url, encoded=True),  # a signature covers the path as it is
                headers=prepared.headers,
                data=prepared.body or None,
                allow_redirects=False,
            )
        except CONNECT_ERRORS as error:
            raise self.route.unreachable(error) from error
        except aiohttp.ClientError as error:
            raise self._transport_error(error) from error
        async with reply:
            _wake_on_bad_framing(reply)
            yield Response(reply.status, policy.fold_headers(reply.raw_headers), self._reads(reply))

    async def _reads(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        try:
            async for data in reply.content.iter_any():
                yield data
        except (aiohttp.ClientError, HttpProcessingError) as error:
            # aiohttp raises ahead of the bytes that came with the break, and they are evidence.
            # Only a private method reaches them. Without it, they alone are lost.
            read_rest = getattr(reply.content, "_read_nowait", None)
            if read_rest and (last := read_rest(-1)):
                yield last
            raise self._transport_error(error) from error

    def _transport_error(self, error: Exception) -> TransportError:
        if isinstance(error, aiohttp.SocketTimeoutError):
            return TransportError(FailureKind.TIMEOUT, f"silence for {self.route.read_timeout:g} s")
        if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
            return policy.not_http_error(error.message)
        return policy.cut_short_error()

    async def _note_reuse(self, *_details: object) -> None:
        self.reused = True


def _wake_on_bad_framing(reply: aiohttp.ClientResponse) -> None:
    """Fails the read at a bad chunk, where aiohttp's C parser would leave the reader waiting."""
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


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Raises NoReplyError for a dropped connection, or aiohttp would silently resend a GET."""
    try:
        return await send(request)
    except CONNECT_ERRORS:
        raise
    except aiohttp.ServerDisconnectedError as error:
        if isinstance(error.message, str):  # otherwise it holds the part of a head that came
            raise policy.NoReplyError from error
        raise
    except (aiohttp.ClientOSError, aiohttp.ClientConnectionResetError) as error:
        raise policy.NoReplyError from error
