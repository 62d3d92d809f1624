"""The event loop that keeps time: when it wakes, when it reads its sockets, and how late."""

import asyncio
import math
import select
import selectors
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter, time
from weakref import WeakKeyDictionary

EPOLL_TICK_SECONDS = 0.001
LARGEST_SELECTABLE_FD = 1023
HEARTBEAT_MS = 5
POLL_INTERVAL_SECONDS = 0.0009
OVERDUE_SECONDS = 0.002  # within a round, or since the last
LONG_ROUND_READS = 96  # they take about a millisecond
READS_BETWEEN_PRIORITY_POLLS = 32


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
        """Has a socket polled again and again within a long round, and not only in its turn."""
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
