"""Reads sockets on time, and keeps with each read the time at which the kernel received it.

A client that serves hundreds of streams reads some of them late. Linux stamps each packet as it
arrives, so that lateness stays out of the figures. TLS runs over memory buffers to keep those
timestamps. Elsewhere a read is timed when it is made. A `Connection` is one socket, and its loop's
`Poller` decides when it is read.
"""

import asyncio
import math
import select
import selectors
import socket
import ssl
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter, time
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from llmconform.providers.http.policy import ReplyKind

EPOLL_TICK_SECONDS = 0.001
LARGEST_SELECTABLE_FD = 1023
HEARTBEAT_MS = 5
POLL_INTERVAL_SECONDS = 0.0009
OVERDUE_SECONDS = 0.002  # within a round, or since the last
LONG_ROUND_READS = 96  # they take about a millisecond
READS_BETWEEN_PRIORITY_POLLS = 32

SO_TIMESTAMPNS = 35  # Linux's; the socket module does not name it
TIMESPEC = struct.Struct("@ll")
READ_BYTES = 2**16
SHORT_READ_BYTES = 479  # the most that Python's small-object allocator gives
MOST_HELD_ITEMS = 3 * 128  # a read takes three
FIRST_READS = 3  # a head, a role and a first token
EVENT_END = b"\n\n\r\n"  # ends an HTTP chunk that holds an event, and never a whole body


class _PreciseSelector(selectors.DefaultSelector):
    """Leaves the last millisecond of a wait to `select`, since epoll would round it up."""

    def __init__(self) -> None:
        super().__init__()
        is_selectable = hasattr(select, "epoll") and self.fileno() <= LARGEST_SELECTABLE_FD
        self._epoll_fds = [self.fileno()] if is_selectable else []

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and self._epoll_fds:
            if timeout > EPOLL_TICK_SECONDS:
                return super().select(timeout - EPOLL_TICK_SECONDS)
            if not select.select(self._epoll_fds, (), (), timeout)[0]:
                return []
            timeout = 0
        return super().select(timeout)


def precise_loop() -> asyncio.AbstractEventLoop:
    """Returns an event loop that keeps time to a fraction of a millisecond."""
    return asyncio.SelectorEventLoop(_PreciseSelector())


class Heartbeat:
    """Counts, in milliseconds, how long a byte arriving at any moment would wait to be read.

    A stall counts once for each beat that it swallowed, so it weighs as much as it lasted.
    """

    def __init__(self) -> None:
        self._lags = Counter[float]()
        self._due = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._needs_timer = True

    def start(self, lags: Counter[float]) -> None:
        self._lags, self._due = lags, perf_counter()
        self.note_reading()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = None, math.inf

    def note_round(self, *, next_is_planned: bool) -> None:
        """Notes a round of reads. While the next is planned, no timer need wake the loop."""
        self._needs_timer = not next_is_planned
        self.note_reading()

    def note_reading(self) -> None:
        now = perf_counter()
        while self._due <= now:
            self._lags[round((now - self._due) * 1e5) / 100] += 1
            self._due += HEARTBEAT_MS / 1000
        if self._needs_timer and not self._timer and self._due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self._due - now, self._beat)

    def _beat(self) -> None:
        self._timer = None
        self.note_reading()


class Poller:
    """Reads all the ready sockets of one loop in rounds, more cheaply than the loop would.

    Waking for each packet costs more than reading it. So with `polls_at_intervals`, a busy poller
    sleeps between rounds, which spoils no timing where the kernel stamps what arrives. Where there
    is no epoll, it leaves the work to the loop.
    """

    def __init__(self) -> None:
        self.polls_at_intervals = False
        self.heartbeat = Heartbeat()
        self.wall_offset = 0.0  # added to the wall clock, it gives `perf_counter`
        self._overdue_at = 0.0
        self._epoll: select.epoll | None = None
        self._readers: dict[int, Callable[[], None]] = {}
        self._priority: dict[int, Callable[[], bool]] = {}

    def watch(self, sock: socket.socket, read: Callable[[], None]) -> None:
        if not hasattr(select, "epoll"):
            asyncio.get_running_loop().add_reader(sock, read)
            return
        if self._epoll is None:
            self._epoll = select.epoll()
            asyncio.get_running_loop().add_reader(self._epoll, self._poll, self._epoll, False)
        self._epoll.register(sock, select.EPOLLIN)
        self._readers[sock.fileno()] = read

    def prioritise(self, sock: socket.socket, as_long_as: Callable[[], bool]) -> None:
        """Polls a socket repeatedly within a long round, and not only in its turn."""
        if sock.fileno() in self._readers:
            self._priority[sock.fileno()] = as_long_as

    def unwatch(self, sock: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        if self._epoll is None:
            loop.remove_reader(sock)
            return
        self._epoll.unregister(sock)
        del self._readers[sock.fileno()]
        self._priority.pop(sock.fileno(), None)
        if not self._readers:
            loop.remove_reader(self._epoll)
            self._epoll.close()
            self._epoll = None

    @property
    def is_overdue(self) -> bool:
        return self._epoll is not None and perf_counter() > self._overdue_at

    def catch_up(self) -> None:
        """Reads now if a round is overdue, since packets that wait together share a timestamp."""
        if self._epoll and self.is_overdue:
            self._read_round(self._epoll)
            self.heartbeat.note_reading()

    def _read_round(self, epoll: "select.epoll") -> bool:
        """Reads each socket that is ready, and returns whether any was."""
        readers, ready = self._readers, epoll.poll(0)
        # Being interrupted between the two clocks could only lower it.
        self.wall_offset = max(perf_counter() - time(), perf_counter() - time())
        self._overdue_at = perf_counter() + OVERDUE_SECONDS
        for fd, _ in self._with_priority(ready) if len(ready) > LONG_ROUND_READS else ready:
            if read := readers.get(fd):
                read()
        self._overdue_at = perf_counter() + OVERDUE_SECONDS
        return bool(ready)

    def _with_priority(self, ready: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        self._priority = {fd: applies for fd, applies in self._priority.items() if applies()}
        priority = select.poll()
        for fd in self._priority:
            priority.register(fd, select.POLLIN)
        step = max(READS_BETWEEN_PRIORITY_POLLS, len(self._priority) // 4)  # so polls cost little
        for start in range(0, len(ready), step):
            yield from priority.poll(0)
            yield from ready[start : start + step]
        yield from priority.poll(0)

    def _poll(self, epoll: "select.epoll", on_timer: bool) -> None:
        is_busy = not epoll.closed and self._read_round(epoll)
        use_timer = is_busy and self.polls_at_intervals and not epoll.closed
        self.heartbeat.note_round(next_is_planned=use_timer)
        loop = asyncio.get_running_loop()
        if use_timer:
            if not on_timer:
                loop.remove_reader(epoll)
            loop.call_later(POLL_INTERVAL_SECONDS, self._poll, epoll, True)
        elif on_timer and not epoll.closed:
            loop.add_reader(epoll, self._poll, epoll, False)


_POLLERS = WeakKeyDictionary[asyncio.AbstractEventLoop, Poller]()


def running_poller() -> Poller:
    loop = asyncio.get_running_loop()
    return _POLLERS.get(loop) or _POLLERS.setdefault(loop, Poller())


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


@dataclass(slots=True, eq=False)  # slots spare each read a miss in the processor's cache
class Connection:
    """Passes its reads to a listener. Without one it is idle, and anything received closes it.

    Among hundreds of streams, a read finds its parser gone from the processor's cache. So stamped
    reads that cannot be a reply's last are held, and passed on together.
    """

    _sock: socket.socket
    _tls: Tls | None = None
    listener: Listener | None = None
    is_open: bool = True
    last_reply: ReplyKind | None = None
    idle_since: float = field(default_factory=perf_counter)
    _held: list[Any] = field(default_factory=list)  # each read's bytes, stamp and `wall_offset`
    _may_hold: bool = False
    _has_timestamps: bool = False
    _delivered: int = 0  # reads, since `expect_reply`
    _unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _poller: Poller = field(default_factory=running_poller)

    def __post_init__(self) -> None:
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._has_timestamps = enable_timestamps(self._sock)
        self._poller.watch(self._sock, self._read)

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
