"""One TCP connection whose reads carry the time at which the kernel received them.

A client that serves hundreds of streams reads some of them late. Linux stamps each packet as it
arrives, so that lateness stays out of the figures. TLS runs over memory buffers to keep those
timestamps. Elsewhere a read is timed when it is made.
"""

import asyncio
import socket
import ssl
import struct
import sys
from contextlib import suppress
from time import perf_counter
from typing import Any, Protocol

from llmconform.harness.bench.load.poller import running_poller
from llmconform.providers.http.policy import ReplyKind

SO_TIMESTAMPNS = 35  # Linux's; the socket module does not name it
TIMESPEC = struct.Struct("@ll")
READ_BYTES = 2**16
SHORT_READ_BYTES = 479  # the most that Python's small-object allocator gives
MOST_HELD_ITEMS = 3 * 128  # a read takes three
FIRST_READS = 3  # a head, a role and a first token
EVENT_END = b"\n\n\r\n"  # ends an HTTP chunk that holds an event, and never a whole body


def enable_timestamps(sock: socket.socket) -> bool:
    """Asks the kernel to stamp what this socket receives, and returns whether it will."""
    if sys.platform == "linux":
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            return True
    return False


class Listener(Protocol):
    def received(self, reads: list[bytes], times: list[float], stamped: bool) -> bool:
        """Takes some reads. Returns whether later ones may be held, as within a chunked body."""

    def closed(self, error: OSError | None) -> None: ...


class Tls:
    """A client's TLS session over memory buffers, which leaves the socket's reads to us."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.ended = False

    async def handshake(self, sock: socket.socket) -> None:
        loop, done = asyncio.get_running_loop(), False
        while not done:
            with suppress(ssl.SSLWantReadError):
                self._session.do_handshake()
                done = True
            await loop.sock_sendall(sock, self._outgoing.read())
            if not done:
                if not (data := await loop.sock_recv(sock, READ_BYTES)):
                    raise ConnectionError("the server hung up during the TLS handshake")
                self._incoming.write(data)

    def encrypt(self, data: bytes) -> bytes:
        self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending and not self.ended:
                record = self._session.read(READ_BYTES)
                self.ended = not record
                plain += record
        except ssl.SSLWantReadError:
            pass
        return plain


class Connection:
    """Passes its reads to a listener. Without one it is idle, and anything received closes it.

    Among hundreds of streams, a read finds its parser gone from the processor's cache. So stamped
    reads that cannot be a reply's last are held, and passed on together.
    """

    # Slots spare each read a miss in the processor's cache.
    __slots__ = (
        "_delivered",
        "_has_timestamps",
        "_held",
        "_loop",
        "_may_hold",
        "_poller",
        "_sock",
        "_tls",
        "_unsent",
        "idle_since",
        "is_open",
        "last_reply",
        "listener",
    )

    def __init__(self, sock: socket.socket, tls: Tls | None = None) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock, self._tls = sock, tls
        self._has_timestamps = enable_timestamps(sock)
        self._held: list[Any] = []  # each read's bytes, stamp and the wall clock's offset
        self._may_hold = False
        self._delivered = 0  # reads, since `expect_reply`
        self._unsent = memoryview(b"")
        self._loop = asyncio.get_running_loop()
        self._poller = running_poller()
        self._poller.watch(sock, self._read)
        self.listener: Listener | None = None
        self.is_open = True
        self.last_reply: ReplyKind | None = None
        self.idle_since = perf_counter()

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def send(self, data: bytes) -> float:
        """Sends the data, and returns when the kernel was given it, or the start of it."""
        data = self._tls.encrypt(data) if self._tls else data
        if self._unsent:
            self._unsent = memoryview(bytes(self._unsent) + data)
            return perf_counter()
        self._unsent, moment = memoryview(data), perf_counter()
        self._write()
        if self._unsent:
            self._loop.add_writer(self._sock, self._write_rest)
        return moment

    def expect_reply(self) -> None:
        """Gives the next reads priority, so that the first token does not get the second's time."""
        self._delivered = 0
        self._poller.prioritise(self._sock, self._is_early)

    def flush(self) -> None:
        """Passes the held reads to the listener."""
        held, self._held = self._held, []
        if held:
            stamps = zip(TIMESPEC.iter_unpack(b"".join(held[1::3])), held[2::3], strict=True)
            times = [offset + seconds + 1e-9 * nanos for (seconds, nanos), offset in stamps]
            self._deliver(held[::3], times, stamped=True)

    def close(self, error: OSError | None = None) -> None:
        self.flush()
        if self.is_open:
            self.is_open = False
            self._poller.unwatch(self._sock, self._loop)
            self._loop.remove_writer(self._sock)
            self._sock.close()
            listener, self.listener = self.listener, None
            if listener:
                listener.closed(error)

    def _is_early(self) -> bool:
        return self._delivered + len(self._held) // 3 < FIRST_READS

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._sock.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # the next read brings the server's early answer, or the same error
            self._unsent = memoryview(b"")

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._sock)

    def _read(self) -> None:
        try:
            if self._may_hold:
                data, ancillary, _, _ = self._sock.recvmsg(SHORT_READ_BYTES, 64)
                held = self._held
                if ancillary and data.endswith(EVENT_END) and len(held) < MOST_HELD_ITEMS:
                    held += data, ancillary[0][2], self._poller.wall_offset
                    return
            elif self._has_timestamps:
                data, ancillary, _, _ = self._sock.recvmsg(READ_BYTES, 64)
            else:
                data, ancillary = self._sock.recv(READ_BYTES), []
            plain = self._tls.decrypt(data) if self._tls else data
        except BlockingIOError:
            return
        except OSError as error:
            self.close(error)
            return
        if plain and ancillary:
            self._held += plain, ancillary[0][2], self._poller.wall_offset
            if self._may_hold and self._poller.is_overdue:  # as when many replies end together
                self._loop.call_soon(self._flush_between_rounds)
                return
        self.flush()
        if plain and not ancillary:  # the kernel takes a moment to begin stamping, if it does
            self._deliver([plain], [perf_counter()], stamped=False)
        if not data or (self._tls and self._tls.ended):
            self.close()

    def _flush_between_rounds(self) -> None:
        self.flush()
        self._poller.catch_up()

    def _deliver(self, reads: list[bytes], times: list[float], *, stamped: bool) -> None:
        if not self.listener:
            self.close()
            return
        self._delivered += len(reads)
        allowed = self.listener.received(reads, times, stamped)
        self._may_hold = allowed and stamped and not self._tls and len(reads[-1]) < SHORT_READ_BYTES
