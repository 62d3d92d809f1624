"""When sockets are read, and how late the heartbeat says that was."""

import asyncio
import select
import socket
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from llmconform.harness.bench.http.connection import Link
from llmconform.harness.bench.http.heartbeat import HEARTBEAT_MS
from llmconform.harness.bench.http.poller import (
    LONG_ROUND,
    OVERDUE_SECONDS,
    READS_A_LOOK,
    running_poller,
)
from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.load.driver import Driver, WorkerLoad
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.plan import Load
from llmconform.harness.bench.workload.requests import Workload
from llmconform.providers import Exchange

needs_epoll = pytest.mark.skipif(not hasattr(select, "epoll"), reason="rounds need epoll")
BEAT = HEARTBEAT_MS / 1000


@contextmanager
def watched_socket():
    """Its far end, and what has been read so far."""
    near, far = socket.socketpair()
    reads, poller = [], running_poller()
    with near, far:
        poller.watch(near, lambda: reads.append(near.recv(99)))
        yield far, reads
        poller.forget(near, asyncio.get_running_loop())


def started_heartbeat(naps):
    lags, poller = Counter(), running_poller()
    poller.naps = naps
    poller.heartbeat.start(lags)
    return poller.heartbeat, lags


@pytest.mark.parametrize("naps", [False, True])
async def test_a_stall_counts_for_as_long_as_it_lasted_and_nothing_counts_after_the_stop(naps):
    heartbeat, lags = started_heartbeat(naps)
    with watched_socket() as (far, reads):
        far.send(b"a")
        while not reads:
            await asyncio.sleep(0)
        time.sleep(11.5 * BEAT)  # blocks the loop, as a busy client does
        await asyncio.sleep(0.001)
        heartbeat.stop()
        counted = lags.total()
        far.send(b"b")
        await asyncio.sleep(3 * BEAT)
    assert lags.total() == counted > 10
    assert max(lags) > 9 * HEARTBEAT_MS


@pytest.mark.parametrize("stays_open", [True, False])
async def test_the_heartbeat_goes_on_when_the_rounds_stop(stays_open):
    heartbeat, lags = started_heartbeat(naps=True)
    with watched_socket() as (far, _):
        for _ in range(50):
            far.send(b"a")
            await asyncio.sleep(0.0002)
        await asyncio.sleep(3 * BEAT if stays_open else 0)
    await asyncio.sleep(3 * BEAT)
    counted = lags.total()
    await asyncio.sleep(10 * BEAT)
    heartbeat.stop()
    assert lags.total() > counted + 5


@needs_epoll
async def test_reading_does_not_wait_for_a_crowd_of_streams_to_take_their_turns():
    class Slow(Channel):
        """Each request keeps the loop busy, and meanwhile a token arrives."""

        def __init__(self):
            pass

        def ready(self, request, *_):
            async def send():
                far.send(b"a")
                time.sleep(OVERDUE_SECONDS * 1.5)
                return Record(Exchange(request), 0, 0)

            return send

    with watched_socket() as (far, reads):
        share = WorkerLoad(Load(concurrency=20, requests=20, ramp=0), Workload(model="m"))
        await Driver(share, Slow(), read=None).run()
    assert reads == [b"a"] * 20


@needs_epoll
async def test_reading_does_not_wait_for_a_crowd_of_replies_to_be_parsed():
    class Slow:
        """A reply's end keeps the loop busy, and meanwhile a token arrives."""

        stamped = False

        def received(self, pieces, times, stamped):
            self.stamped = stamped
            if pieces[-1].endswith(b"end"):
                far.send(b"a")
                time.sleep(OVERDUE_SECONDS * 1.5)
            return True

        def closed(self, error):
            pass

    with watched_socket() as (far, reads), ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        peers = []
        for _ in range(20):
            link = Link(socket.create_connection(server.getsockname()))
            link.listener = Slow()
            stack.callback(link.close)
            peers.append(stack.enter_context(server.accept()[0]))
            peers[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(10):
                while not link.listener.stamped:  # the kernel takes a moment to begin
                    peers[-1].send(b"head")
                    await asyncio.sleep(0.002)
        for peer in peers:
            peer.send(b"end")
        async with asyncio.timeout(10):
            while len(b"".join(reads)) < 20:
                await asyncio.sleep(0.01)
    assert max(map(len, reads)) <= 2


@needs_epoll
@pytest.mark.parametrize(("earlier_reads", "is_favoured"), [(2, True), (3, False)])
async def test_a_first_token_does_not_wait_for_a_long_round(earlier_reads, is_favoured):
    order, loop = [], asyncio.get_running_loop()

    class Noting:
        def received(self, pieces, times, stamped):
            order.extend(pieces)
            return False

        def closed(self, error):
            pass

    def read_other(sock):
        if b"other" not in order:
            peer.send(b"token")
        order.append(sock.recv(99))

    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        link = Link(socket.create_connection(server.getsockname()))
        link.listener, peer = Noting(), stack.enter_context(server.accept()[0])
        stack.callback(link.close)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.await_reply()
        for count in range(earlier_reads):
            peer.send(b"head")
            while len(order) == count:
                await asyncio.sleep(0.001)
        for _ in range(LONG_ROUND + 1):
            near, far = map(stack.enter_context, socket.socketpair())
            running_poller().watch(near, partial(read_other, near))
            stack.callback(running_poller().forget, near, loop)
            far.send(b"other")
        async with asyncio.timeout(10):
            while b"token" not in order:
                await asyncio.sleep(0.001)
    assert (order.index(b"token") - earlier_reads <= 2 * READS_A_LOOK) == is_favoured
