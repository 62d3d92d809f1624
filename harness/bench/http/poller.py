"""Tells connections when they can be read, at less cost for each read than the event loop."""

import asyncio
import select
import socket
from collections.abc import Callable
from time import perf_counter, time
from weakref import WeakKeyDictionary

NAP_SECONDS = 0.0009


class Poller:
    """One for each loop. It needs epoll, and leaves the work to the loop where there is none.

    Waking for each packet costs more than reading it. So while `naps` is set, a busy poller sleeps
    between rounds. That spoils no timing where the kernel stamps what arrives.
    """

    def __init__(self) -> None:
        self.naps = False
        self.wall_offset = 0.0  # what turns the wall clock into `perf_counter`, in this round
        self._epoll: select.epoll | None = None
        self._readers: dict[int, Callable[[], None]] = {}

    def watch(self, sock: socket.socket, read: Callable[[], None]) -> None:
        if not hasattr(select, "epoll"):
            asyncio.get_running_loop().add_reader(sock, read)
            return
        if self._epoll is None:
            self._epoll = select.epoll()
            asyncio.get_running_loop().add_reader(self._epoll, self._poll, self._epoll, False)
        self._epoll.register(sock, select.EPOLLIN)
        self._readers[sock.fileno()] = read

    def forget(self, sock: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        if self._epoll is None:
            loop.remove_reader(sock)
            return
        self._epoll.unregister(sock)
        del self._readers[sock.fileno()]
        if not self._readers:
            loop.remove_reader(self._epoll)
            self._epoll.close()
            self._epoll = None

    def _poll(self, epoll: "select.epoll", napped: bool) -> None:
        readers = self._readers
        ready = [] if epoll.closed else epoll.poll(0)
        # Being interrupted between the two clocks could only lower it.
        self.wall_offset = max(perf_counter() - time(), perf_counter() - time())
        for number, _ in ready:
            if read := readers.get(number):
                read()
        if epoll.closed:
            return
        loop = asyncio.get_running_loop()
        if ready and self.naps:
            if not napped:
                loop.remove_reader(epoll)
            loop.call_later(NAP_SECONDS, self._poll, epoll, True)
        elif napped:
            loop.add_reader(epoll, self._poll, epoll, False)


_POLLERS = WeakKeyDictionary[asyncio.AbstractEventLoop, Poller]()


def running_poller() -> Poller:
    return _POLLERS.setdefault(asyncio.get_running_loop(), Poller())
