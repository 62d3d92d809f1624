"""When sockets are read, and how late the heartbeat says that was."""

import asyncio
import select
import socket
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from llmconform.harness.bench.load.channel import Channel
from llmconform.harness.bench.load.driver import Driver
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.load.sockets import (
    HEARTBEAT_MS,
    LONG_ROUND_READS,
    OVERDUE_SECONDS,
    READS_BETWEEN_PRIORITY_POLLS,
    Connection,
    running_poller,
)
from llmconform.harness.bench.workload.plan import Load, WorkerLoad
from llmconform.harness.bench.workload.requests import Workload
from llmconform.providers import Exchange

needs_epoll = pytest.mark.skipif(not hasattr(select, "epoll"), reason="rounds need epoll")
BEAT = HEARTBEAT_MS / 1000


@contextmanager
def watched_socket():
    """Gives the far end of a watched socket, and a list of what has been read from it."""
    near, far = socket.socketpair()
    reads, poller = [], running_poller()
    with near, far:
        poller.watch(near, lambda: reads.append(near.recv(99)))
        yield far, reads
        poller.unwatch(near, asyncio.get_running_loop())


def started_heartbeat(polls_at_intervals):
    lags, poller = Counter(), running_poller()
    poller.polls_at_intervals = polls_at_intervals
    poller.heartbeat.start(lags)
    return poller.heartbeat, lags


@pytest.mark.parametrize("polls_at_intervals", [False, True])
async def test_a_stall_counts_for_as_long_as_it_lasted_and_nothing_counts_after_the_stop(
    polls_at_intervals,
):
    heartbeat, lags = started_heartbeat(polls_at_intervals)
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
    heartbeat, lags = started_heartbeat(polls_at_intervals=True)
    with watched_socket() as (far, _):
        for _ in range(50):
            far.send(b"a")
            await asyncio.sleep(0.0002)
        await asyncio.sleep(3 * BEAT if stays_open else 0)
    await asyncio.sleep(3 * BEAT)
    counted = lags.total()
    for _ in range(6):  # one at a time, or a single late beat on a busy host would do
        async with asyncio.timeout(10):
            while lags.total() == counted:
                await asyncio.sleep(BEAT)
        counted = lags.total()
    heartbeat.stop()


@needs_epoll
async def test_reading_does_not_wait_for_a_crowd_of_streams_to_take_their_turns():
    class Slow(Channel):
        """Each request keeps the loop busy, and meanwhile a token arrives."""

        def __init__(self):
            pass

        def prepare(self, request, *_):
            async def send():
                far.send(b"a")
                time.sleep(OVERDUE_SECONDS * 1.5)
                return Record(Exchange(request), 0, 0)

            return send

    with watched_socket() as (far, reads):
        worker_load = WorkerLoad(Load(concurrency=20, requests=20, ramp=0), Workload(model="m"))
        await Driver(worker_load, Slow()).run()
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
            connection = Connection(socket.create_connection(server.getsockname()))
            connection.listener = Slow()
            stack.callback(connection.close)
            peers.append(stack.enter_context(server.accept()[0]))
            peers[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(10):
                while not connection.listener.stamped:  # the kernel takes a moment to begin
                    peers[-1].send(b"head")
                    await asyncio.sleep(0.002)
        for peer in peers:
            peer.send(b"end")
        async with asyncio.timeout(10):
            while len(b"".join(reads)) < 20:
                await asyncio.sleep(0.01)
    assert max(map(len, reads)) <= 2


@needs_epoll
@pytest.mark.parametrize(("earlier_reads", "has_priority"), [(2, True), (3, False)])
async def test_a_first_token_does_not_wait_for_a_long_round(earlier_reads, has_priority):
    order, loop = [], asyncio.get_running_loop()

    class Recording:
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
        connection = Connection(socket.create_connection(server.getsockname()))
        connection.listener, peer = Recording(), stack.enter_context(server.accept()[0])
        stack.callback(connection.close)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.expect_reply()
        for count in range(earlier_reads):
            peer.send(b"head")
            while len(order) == count:
                await asyncio.sleep(0.001)
        for _ in range(LONG_ROUND_READS + 1):
            near, far = map(stack.enter_context, socket.socketpair())
            running_poller().watch(near, partial(read_other, near))
            stack.callback(running_poller().unwatch, near, loop)
            far.send(b"other")
        async with asyncio.timeout(10):
            while b"token" not in order:
                await asyncio.sleep(0.001)
    assert (
        order.index(b"token") - earlier_reads <= 2 * READS_BETWEEN_PRIORITY_POLLS
    ) == has_priority
