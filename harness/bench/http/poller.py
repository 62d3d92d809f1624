"""Tells connections when they can be read, at less cost for each read than the event loop."""

import asyncio
import select
import socket
from collections.abc import Callable, Iterator
from time import perf_counter, time
from weakref import WeakKeyDictionary

from llmconform.harness.bench.http.heartbeat import Heartbeat

NAP_SECONDS = 0.0009
OVERDUE_SECONDS = 0.002  # within a round, or since the last
LONG_ROUND = 96  # reads, which take about a millisecond
READS_A_LOOK = 32  # between two looks at the favoured sockets


class Poller:
    """One for each loop. It needs epoll, and leaves the work to the loop where there is none.

    Waking for each packet costs more than reading it. So while `naps` is set, a busy poller sleeps
    between rounds. That spoils no timing where the kernel stamps what arrives.
    """

    def __init__(self) -> None:
        self.naps = False
        self.heartbeat = Heartbeat()
        self.wall_offset = 0.0  # what turns the wall clock into `perf_counter`, in this round
        self._overdue_at = 0.0
        self._epoll: select.epoll | None = None
        self._readers: dict[int, Callable[[], None]] = {}
        self._favoured: dict[int, Callable[[], bool]] = {}

    def watch(self, sock: socket.socket, read: Callable[[], None]) -> None:
        if not hasattr(select, "epoll"):
            asyncio.get_running_loop().add_reader(sock, read)
            return
        if self._epoll is None:
            self._epoll = select.epoll()
            asyncio.get_running_loop().add_reader(self._epoll, self._poll, self._epoll, False)
        self._epoll.register(sock, select.EPOLLIN)
        self._readers[sock.fileno()] = read

    def favour(self, sock: socket.socket, as_long_as: Callable[[], bool]) -> None:
        """Has it read again and again within a long round, and not only in its turn."""
        if sock.fileno() in self._readers:
            self._favoured[sock.fileno()] = as_long_as

    def forget(self, sock: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        if self._epoll is None:
            loop.remove_reader(sock)
            return
        self._epoll.unregister(sock)
        del self._readers[sock.fileno()]
        self._favoured.pop(sock.fileno(), None)
        if not self._readers:
            loop.remove_reader(self._epoll)
            self._epoll.close()
            self._epoll = None

    @property
    def is_overdue(self) -> bool:
        return self._epoll is not None and perf_counter() > self._overdue_at

    def catch_up(self) -> None:
        """Reads now if the loop has been too busy to: packets that wait together share a stamp."""
        if self._epoll and self.is_overdue:
            self._read_round(self._epoll)
            self.heartbeat.note_reading()

    def _read_round(self, epoll: "select.epoll") -> bool:
        readers, ready = self._readers, epoll.poll(0)
        # Being interrupted between the two clocks could only lower it.
        self.wall_offset = max(perf_counter() - time(), perf_counter() - time())
        self._overdue_at = perf_counter() + OVERDUE_SECONDS
        for number, _ in self._with_favoured(ready) if len(ready) > LONG_ROUND else ready:
            if read := readers.get(number):
                read()
        self._overdue_at = perf_counter() + OVERDUE_SECONDS
        return bool(ready)

    def _with_favoured(self, ready: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        self._favoured = {number: holds for number, holds in self._favoured.items() if holds()}
        favoured = select.poll()
        for number in self._favoured:
            favoured.register(number, select.POLLIN)
        step = max(READS_A_LOOK, len(self._favoured) // 4)  # so that looking costs little
        for start in range(0, len(ready), step):
            yield from favoured.poll(0)
            yield from ready[start : start + step]
        yield from favoured.poll(0)

    def _poll(self, epoll: "select.epoll", napped: bool) -> None:
        naps = not epoll.closed and self._read_round(epoll) and self.naps and not epoll.closed
        self.heartbeat.note_round(next_is_planned=naps)
        loop = asyncio.get_running_loop()
        if naps:
            if not napped:
                loop.remove_reader(epoll)
            loop.call_later(NAP_SECONDS, self._poll, epoll, True)
        elif napped and not epoll.closed:
            loop.add_reader(epoll, self._poll, epoll, False)


_POLLERS = WeakKeyDictionary[asyncio.AbstractEventLoop, Poller]()


def running_poller() -> Poller:
    loop = asyncio.get_running_loop()
    return _POLLERS.get(loop) or _POLLERS.setdefault(loop, Poller())
