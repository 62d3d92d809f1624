"""Carries requests with an HTTP library: no redirects, no hidden retries, bounded memory."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NoReturn
from urllib.parse import urlsplit

from llmconform.providers.config.urls import proxy_for
from llmconform.providers.core.errors import SetupError, TransportError
from llmconform.providers.core.exchange import FailureKind, Resend, Response
from llmconform.providers.http import policy
from llmconform.providers.http.policy import Inflater, KeepAlive, NoReplyError, ReplyKind


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request ready for any HTTP client. The URL is already percent-encoded."""

    method: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)  # names in lower case
    body: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Route:
    """The address, proxy, TLS settings and timeouts with which to reach one server."""

    url: str
    proxy: str | None = field(repr=False)
    ssl_context: ssl.SSLContext
    connect_timeout: float
    read_timeout: float | None = None  # seconds between reads; only aiohttp applies it, for Bedrock

    def unreachable(self, error: BaseException) -> TransportError:
        server = _server(self.url) + (f" by the proxy {_server(self.proxy)}" if self.proxy else "")
        return TransportError(FailureKind.UNREACHABLE, _why_unreachable(error, server))


def route_to(url: str, ca_bundle: str | None, connect_timeout: float) -> Route:
    """Returns the route to `url`, by the proxy that the environment names for it."""
    proxy = proxy_for(url)
    if not any(address.startswith("https:") for address in (url, proxy or "")):
        return Route(url, proxy, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), connect_timeout)
    try:
        return Route(url, proxy, ssl.create_default_context(cafile=ca_bundle), connect_timeout)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise SetupError(f"Cannot use the CA bundle {ca_bundle}: {cause}.") from error


class RequestBuilt(BaseException):
    """Carries a request out of a vendor's SDK, whose retry loop would catch an Exception."""

    def __init__(self, request: Any) -> None:
        self.request = request


def intercept(request: Any, **_: object) -> NoReturn:
    """Stops a vendor's SDK when installed as the hook with which it would send."""
    raise RequestBuilt(request)


class HttpConnection(ABC):
    """An HTTP library's client, kept to one request at a time and so to one socket.

    The libraries' own pools do not tell how long a socket was idle, or what it carried last.
    """

    reused = False  # whether the latest request went on the socket of the one before
    last_reply: ReplyKind | None = None
    idle_since = 0.0
    had_time_to_close = False  # if so, a later close means that a request was dropped

    @abstractmethod
    def send(self, prepared: Prepared) -> AbstractAsyncContextManager[Response]:
        """Sends once, and yields the body undecoded. Raises NoReplyError or TransportError."""

    @abstractmethod
    async def aclose(self) -> None: ...


class Transport:
    """A pool of connections to one server, in any HTTP library."""

    def __init__(self, new_connection: Callable[[], HttpConnection]) -> None:
        self._new_connection = new_connection
        self._keep_alive = KeepAlive()
        self._connections: set[HttpConnection] = set()
        self._idle: list[HttpConnection] = []

    @asynccontextmanager
    async def open(self, prepared: Prepared) -> AsyncIterator[Response]:
        """Starts a reply, whatever its status. Raises TransportError, then or while it is read."""
        async with AsyncExitStack() as stack:
            response = await self._start(prepared, stack)
            if encoding := response.headers.get("content-encoding"):
                response.reads = Inflater(encoding).reads(response.reads)
            yield response

    async def aclose(self) -> None:
        self._idle.clear()
        while self._connections:
            await self._connections.pop().aclose()

    async def _start(self, prepared: Prepared, stack: AsyncExitStack) -> Response:
        connection = self._idle.pop() if self._idle else self._new_connection()
        after, sent = connection.last_reply, perf_counter()
        try:
            response = await stack.enter_async_context(self._send(connection, prepared))
        except NoReplyError:
            if not connection.reused:
                raise
            idle, waited = sent - connection.idle_since, perf_counter() - sent
            reason = self._keep_alive.resend_reason(after, idle=idle, waited=waited)
            if after and connection.had_time_to_close and reason is Resend.UNANNOUNCED:
                self._keep_alive.note_reuse(after)  # it keeps connections, and drops requests
                raise
            if not reason:
                raise
            response = await stack.enter_async_context(self._send(self._new_connection(), prepared))
            response.resent = reason
            return response
        if after and connection.reused:
            self._keep_alive.note_reuse(after)
        return response

    @asynccontextmanager
    async def _send(
        self, connection: HttpConnection, prepared: Prepared
    ) -> AsyncIterator[Response]:
        self._connections.add(connection)
        keep = False
        try:
            async with connection.send(prepared) as response:
                kind = policy.reply_kind(response.status, response.headers)
                yield response
            connection.last_reply, connection.idle_since = kind, perf_counter()
            connection.had_time_to_close = self._keep_alive.should_wait_for_close(kind)
            if connection.had_time_to_close:
                await asyncio.sleep(policy.CLOSE_WAIT_SECONDS)
            keep = connection.had_time_to_close or self._keep_alive.may_reuse(kind)
        finally:
            if keep:
                self._idle.append(connection)
            else:
                await connection.aclose()
                self._connections.discard(connection)


def _server(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _why_unreachable(error: BaseException, server: str) -> str:
    """Returns the first cause that a user can act on, from under the HTTP library's wrappers."""
    cause: BaseException | None = error
    while cause is not None:
        if type(cause) is ssl.SSLCertVerificationError:  # aiohttp's subclasses lack the details
            reason = cause.verify_message.rstrip(".")
            return f"the certificate of {server} is not trusted ({reason}). Is ca_bundle needed?"
        if type(cause).__module__ == "ssl" and isinstance(cause, ssl.SSLError):
            return f"TLS with {server} failed ({cause.reason}). If it speaks plain HTTP, write http://."
        if isinstance(cause, ConnectionRefusedError):
            return f"the connection to {server} was refused. Is the server running?"
        if isinstance(cause, TimeoutError):
            return f"connecting to {server} timed out."
        error = cause if isinstance(cause, OSError) else error
        grouped = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else None
        cause = grouped or cause.__cause__ or cause.__context__
    detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"no connection to {server}: {detail}"
