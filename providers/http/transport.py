"""What every HTTP client must do alike: no redirects, no hidden retries, bounded memory."""

import ssl
import zlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from llmconform.providers.errors import TransportError
from llmconform.providers.exchange import FailureKind
from llmconform.providers.provider import Response

ACCEPT_ENCODING = "gzip, deflate"
INFLATED_READ_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request ready for any HTTP client. The URL is already percent-encoded."""

    method: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)  # names in lower case
    body: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Route:
    """How to reach one server."""

    url: str
    proxy: str | None = field(repr=False)
    ssl_context: ssl.SSLContext
    connect_timeout: float
    read_timeout: float | None = None  # between reads; the whole reply has its own limit

    def unreachable(self, error: BaseException) -> TransportError:
        server = _server(self.url) + (f" by the proxy {_server(self.proxy)}" if self.proxy else "")
        return TransportError(FailureKind.UNREACHABLE, _why_unreachable(error, server))


class StaleConnectionError(Exception):
    """A kept-alive connection died before any reply, as when the server had just closed it."""


class Transport(ABC):
    def __init__(self, route: Route) -> None:
        self.route = route

    @asynccontextmanager
    async def open(self, prepared: Prepared) -> AsyncIterator[Response]:
        """Starts a reply, whatever its status. Raises TransportError, then or while it is read."""
        async with AsyncExitStack() as stack:
            response = None
            while response is None:
                try:
                    response = await stack.enter_async_context(self._attempt(prepared))
                except StaleConnectionError:  # each one leaves the pool, so this ends
                    continue
            if encoding := response.headers.get("content-encoding"):
                response.reads = _inflated(response.reads, Inflater(encoding))
            yield response

    @abstractmethod
    def _attempt(self, prepared: Prepared) -> AbstractAsyncContextManager[Response]:
        """Sends once, and yields the body undecoded."""

    @abstractmethod
    async def aclose(self) -> None: ...


def folded(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Names in lower case, with the values of a repeated name joined."""
    result: dict[str, str] = {}
    for name, value in headers:
        name = name.lower()
        result[name] = f"{result[name]}, {value}" if name in result else value
    return result


def cut(error: BaseException) -> TransportError:
    detail = " ".join(str(error).split())[:300] or type(error).__name__
    return TransportError(FailureKind.CUT, f"the connection broke: {detail}")


class Inflater:
    """Decompresses a bounded piece at a time, so that the reader's size limit stops a bomb."""

    def __init__(self, content_encoding: str) -> None:
        self._encoding = content_encoding.strip().lower()
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._encoding in ("br", "zstd", "compress"):
            raise self._broken("is in {}, which was not offered")
        if self._encoding not in ("gzip", "x-gzip", "deflate"):
            yield data
            return
        more = bool(data)
        while more:
            if self._stream is None or self._stream.eof:  # a gzip body may have several members
                self._stream = zlib.decompressobj(_window_bits(self._encoding, data[0]))
            stream = self._stream
            try:
                piece = stream.decompress(data, INFLATED_READ_BYTES)
            except zlib.error as error:
                raise self._broken("is not valid {}") from error
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            more = bool(data) or (len(piece) == INFLATED_READ_BYTES and not stream.eof)
            if piece:
                yield piece

    def end(self) -> None:
        if self._stream and not self._stream.eof:
            raise self._broken("stops before the end of its {} stream")

    def _broken(self, how: str) -> TransportError:
        return TransportError(FailureKind.CUT, f"the body {how.format(self._encoding)}")


async def _inflated(reads: AsyncIterator[bytes], inflater: Inflater) -> AsyncIterator[bytes]:
    async for data in reads:
        for piece in inflater.feed(data):
            yield piece
    inflater.end()


def _window_bits(encoding: str, first_byte: int) -> int:
    if encoding != "deflate":
        return zlib.MAX_WBITS | 16
    has_zlib_header = first_byte & 0x0F == zlib.DEFLATED
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS


def _server(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _why_unreachable(error: BaseException, server: str) -> str:
    """The first cause that a user can act on, from under the HTTP client's own wrappers."""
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
