"""Holds what every HTTP client does alike: limits, headers, errors, resending and decompression."""

import sys
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress

from llmconform.providers.core.errors import TransportError
from llmconform.providers.core.exchange import Exchange, Failure, FailureKind, Resend

MAX_BODY_BYTES = 64 * 2**20  # after decompression; a stream of 128,000 tokens takes about 40 MiB
MAX_READS = 2**20  # reads in one reply
MAX_HEAD_BYTES = 100 * 2**10  # httpx's limit on headers, which cannot be changed
ACCEPT_ENCODING = "gzip, deflate"
INFLATED_READ_BYTES = 2**20  # the most that is decompressed at a time
LONG_IDLE_SECONDS = 1.0  # after this a server may be closing a kept-alive connection
CLOSE_WAIT_SECONDS = 0.5  # how long a server is given to close a connection by itself
WANTED_FILES = 2**16  # the limit on open files to ask for; each connection takes one
MACOS_MAX_FILES = 10_240  # the highest such limit that macOS allows

ReplyKind = tuple[int | None, bool]  # the status, and whether the length was known beforehand


def raise_file_limit() -> int:
    """Raises the soft limit on open files as far as the system allows, and returns it."""
    if sys.platform == "win32":
        return WANTED_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (WANTED_FILES if limit == resource.RLIM_INFINITY else limit for limit in limits)
    for wanted in (min(hard, WANTED_FILES), min(hard, MACOS_MAX_FILES)):
        with suppress(ValueError, OSError):
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
                return wanted
    return soft


def check_size(size: int, reads: int) -> None:
    if size > MAX_BODY_BYTES:
        raise oversize_error(MAX_BODY_BYTES)
    if reads > MAX_READS:
        raise TransportError(FailureKind.OVERSIZE, f"the reply passed {MAX_READS:,} reads")


def oversize_error(limit: int) -> TransportError:
    why = ", far beyond its token limit" if limit < MAX_BODY_BYTES else ""
    return TransportError(FailureKind.OVERSIZE, f"the reply passed {limit / 2**20:.3g} MiB{why}")


def timeout_failure(exchange: Exchange, seconds: float) -> Failure:
    waited_for = "no reply" if exchange.status is None else "the reply did not end"
    return Failure(FailureKind.TIMEOUT, f"{waited_for} within {seconds:g} s")


class NoReplyError(TransportError):
    def __init__(self) -> None:
        super().__init__(FailureKind.CUT, "the connection closed without a reply")


def cut_short_error() -> TransportError:
    return TransportError(FailureKind.CUT, "the connection broke before the reply ended")


def not_http_error(reason: str) -> TransportError:
    reason = reason.partition("\n")[0].rstrip(":")[:200]
    return TransportError(FailureKind.CUT, f"the reply is not valid HTTP: {reason}")


def fold_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Returns headers with names in lower case, and the values of a repeated name joined."""
    result: dict[str, str] = {}
    for raw_name, raw_value in headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace").strip()
        result[name] = f"{result[name]}, {value}" if name in result else value
    return result


def reply_kind(status: int | None, headers: dict[str, str]) -> ReplyKind:
    return status, "content-length" in headers


class KeepAlive:
    """Tells a server that was closing a connection as we wrote from one that dropped a request.

    Some servers close without notice only after a stream, or after an error, so each kind of
    reply is learned apart. `after` is the kind of a connection's last reply, if it had one.
    """

    def __init__(self) -> None:
        self._stays_open: dict[ReplyKind, bool] = {}
        self._waited_for: set[ReplyKind] = set()

    def may_reuse(self, after: ReplyKind) -> bool:
        return self._stays_open.get(after, True)

    def should_wait_for_close(self, after: ReplyKind) -> bool:
        """Returns true, once for each kind, if the server is thought to close after such replies.

        The caller then waits to see whether it really does.
        """
        wanted = not self.may_reuse(after) and after not in self._waited_for
        if wanted:
            self._waited_for.add(after)
        return wanted

    def note_reuse(self, after: ReplyKind) -> None:
        self._stays_open[after] = True

    def resend_reason(
        self, after: ReplyKind | None, *, idle: float, waited: float
    ) -> Resend | None:
        """Returns why an unanswered request may be resent once on a new connection, or None.

        The connection had been unused for `idle` seconds, and died `waited` seconds after the
        write.
        """
        if waited > LONG_IDLE_SECONDS:  # the server had the request, and worked on it
            return None
        if idle > LONG_IDLE_SECONDS:
            return Resend.IDLE
        if after is None or self._stays_open.get(after):
            return None
        self._stays_open[after] = False  # not reused again, so a second drop is not resent
        return Resend.UNANNOUNCED


class Inflater:
    """Decompresses a bounded piece at a time, so that the reader's size limit stops a bomb."""

    def __init__(self, content_encoding: str) -> None:
        self._encoding = content_encoding.strip().lower()
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._encoding in ("br", "zstd", "compress"):
            raise self._error("is in {}, which was not offered")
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
                raise self._error("is not valid {}") from error
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            more = bool(data) or (len(piece) == INFLATED_READ_BYTES and not stream.eof)
            if piece:
                yield piece

    def end(self) -> None:
        if self._stream and not self._stream.eof:
            raise self._error("stops before the end of its {} stream")

    async def reads(self, compressed: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for data in compressed:
            for piece in self.feed(data):
                yield piece
        self.end()

    def _error(self, how: str) -> TransportError:
        return TransportError(FailureKind.CUT, f"the body {how.format(self._encoding)}")


def _window_bits(encoding: str, first_byte: int) -> int:
    if encoding != "deflate":
        return zlib.MAX_WBITS | 16
    has_zlib_header = first_byte & 0x0F == zlib.DEFLATED
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS
