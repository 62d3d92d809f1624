"""Sends one worker's part of a stage on time, and queues the raw records for analysis."""

import asyncio
import math
import pickle
import sys
from collections import deque
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from time import perf_counter, thread_time
from typing import NamedTuple

from llmconform.harness.bench.load.channel import Channel, Send
from llmconform.harness.bench.load.record import ClientCost, Record, read_condensed
from llmconform.harness.bench.load.sockets import running_poller
from llmconform.harness.bench.workload.plan import WorkerLoad
from llmconform.harness.bench.workload.requests import Conversation
from llmconform.harness.garbage import few_collections
from llmconform.harness.reply.failures import ACCOUNT_STATUSES
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import FailureKind
from llmconform.providers.http.policy import raise_file_limit

OBJECTS_PER_STREAM = 100  # which the garbage collector need not search
FULL_BATCH_BYTES = 2**19  # pickled in under a millisecond, and up to 30 times as large once read
BATCH_WAIT_SECONDS = 0.1  # the longest that a record waits for others
MOST_UPDATE_BYTES = 2**22
MOST_UNJUDGED_BYTES = 2**25  # beyond this no request is sent, so that memory stays bounded

LEAD_SECONDS = 0.002  # lets the first request be prepared before it is due
MOST_SENDS_PER_TURN = 16  # of overdue requests, in one turn of the loop
SPARE_SECONDS = 0.01  # with this long until the next send, a later request may be prepared
MOST_REQUESTS_AHEAD = 256
MOST_TOKENS_AHEAD = 2 * 10**6
MOST_SECONDS_AHEAD = 30
# With this many streams and replies this long, the sockets are polled at intervals.
MANY_STREAMS = 32
LONG_REPLY_SECONDS = 0.2

MOST_EARLY_CONNECTIONS = 1024
RESERVED_FILES = 12
SELECTABLE_SOCKETS = 448  # on Windows

# A stage is abandoned after many hard failures in a row, or after a few and a long outage.
HARD_FAILURES = (FailureKind.UNREACHABLE, FailureKind.TIMEOUT, FailureKind.OVERSIZE)
MANY_HARD_FAILURES = 50
FEW_HARD_FAILURES = 3
LONG_OUTAGE_SECONDS = 30.0


class RecordQueue:
    """Holds finished records until they are analyzed, pickled in batches, which is quicker.

    `add` and `flush` belong on the event loop. One other thread may `take`.
    """

    def __init__(self) -> None:
        self._records: list[Record] = []  # not yet in a batch
        self._record_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._batches: deque[bytes] = deque()
        self._bytes_in = self._bytes_out = 0  # each is counted by one thread

    @property
    def waiting_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    def add(self, record: Record) -> None:
        self._records.append(record)
        self._record_bytes += record.size
        if self._record_bytes >= FULL_BATCH_BYTES:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(BATCH_WAIT_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._records:
            batch = pickle.dumps(self._records, pickle.HIGHEST_PROTOCOL)
            self._bytes_in += len(batch)
            self._batches.append(batch)
        self._records, self._record_bytes, self._timer = [], 0, None

    def take(self) -> list[bytes]:
        """Removes and returns the oldest batches, enough for one update."""
        batches, full = [], self._bytes_out + MOST_UPDATE_BYTES
        while self._batches and self._bytes_out < full:
            batches.append(self._batches.popleft())
            self._bytes_out += len(batches[-1])
        return batches


class WorkerUpdate(NamedTuple):
    batches: list[bytes]  # of the records since the last update, each a pickled list
    in_flight: int
    cost: ClientCost | None  # only in the stage's last update


class _FirstRequest(NamedTuple):
    """A conversation whose first request is ready to send."""

    number: int
    conversation: Conversation
    send: Send


class Driver:
    """Keeps a number of streams busy, or starts requests on a schedule.

    Its coroutines belong on the event loop. Another thread may call `update`.
    """

    def __init__(self, stage: WorkerLoad, channel: Channel) -> None:
        self._stage, self._channel = stage, channel
        self._load, self._workload = stage.load, stage.workload
        self._indices, self._schedule = stage.indices(), stage.schedule()
        self._ahead: deque[tuple[float, _FirstRequest]] = deque()  # each with when it is due
        self._spare: deque[_FirstRequest] = deque()  # for the next streams that come free
        self._queue, self._queue_lock = RecordQueue(), asyncio.Lock()
        self._cost, self._finished = ClientCost(), False
        self._in_flight = self._hard_failures = 0
        self._origin = self._last_alive = 0.0
        self._deadline = math.inf
        self._sending: asyncio.Task[None] | None = None
        self._most_connections = _connection_limit()

    async def prepare(self) -> None:
        """Opens connections and prepares requests, before the clock starts."""
        stage, load, limit = self._stage, self._load, self._most_connections
        rate = load.rate and load.rate / stage.workers
        connections = len(stage.slots)
        if max(1, connections) > limit:
            raise SetupError(
                f"`ulimit -n` leaves room for {limit:,} connections, and the stage "
                f"{stage.name} needs more. Raise it, or add --processes."
            )
        if rate:
            burst = self._workload.trace.largest_tie if self._workload.trace else 0
            connections = min(math.ceil(stage.streams) + burst, MOST_EARLY_CONNECTIONS, limit)
            while self._prepare_ahead():
                pass
        else:
            self._workload.request(0)  # builds the corpus, which is made on first use
        requests = load.warmup + load.requests if load.requests else connections
        await self._channel.open_connections(min(connections, requests), rate)

    async def run(self) -> None:
        poller, streams = running_poller(), self._stage.streams
        if self._channel.is_remote:  # otherwise it would only take time from the model
            poller.heartbeat.start(self._cost.lag_ms)
        replies_are_long = self._workload.expected_latency > LONG_REPLY_SECONDS
        poller.polls_at_intervals = streams >= MANY_STREAMS and replies_are_long
        self._origin = self._last_alive = perf_counter() + LEAD_SECONDS
        cpu = thread_time()
        self._sending = asyncio.create_task(self._send_all())
        try:
            with few_collections(round(OBJECTS_PER_STREAM * streams)):
                await asyncio.wait([self._sending])
            self._cost.cpu_seconds = spent = thread_time() - cpu
            self._cost.cpu_share = spent / (perf_counter() - self._origin + LEAD_SECONDS)
            with suppress(asyncio.CancelledError):
                self._sending.result()
        except* SetupError as errors:  # such as credentials that have expired
            self._cost.abandon_reason = str(errors.exceptions[0])
        finally:
            poller.heartbeat.stop()
            self._queue.flush()
            await self._channel.close_connections()
        self._finished = True

    async def stop(self) -> None:
        """Abandons the requests in flight, which then count as neither served nor failed."""
        if self._sending:
            self._sending.cancel()

    @property
    def has_backlog(self) -> bool:
        return self._queue.waiting_bytes > MOST_UPDATE_BYTES

    def update(self) -> WorkerUpdate:
        finished = self._finished  # read first, so that no record is left behind
        batches = self._queue.take()
        cost = self._cost if finished and not self._queue.waiting_bytes else None
        return WorkerUpdate(batches, self._in_flight, cost)

    async def _send_all(self) -> None:
        streams, ramp = self._load.concurrency, self._stage.ramp
        async with asyncio.TaskGroup() as group:
            if not streams:
                await self._send_at_rate(group)
                return
            for slot, index in zip(self._stage.slots, self._indices, strict=False):
                group.create_task(self._run_stream(index, ramp * slot / streams))

    async def _run_stream(self, first_index: int, delay: float) -> None:
        due = self._origin + delay
        await _sleep_until(due - LEAD_SECONDS)
        first: _FirstRequest | None = self._first_request(first_index)
        while first and due < self._deadline:
            await _sleep_until(due)
            if first.number >= self._load.warmup and self._load.duration:
                self._deadline = min(self._deadline, due + self._load.duration)
            due = await self._run_conversation(first, due)
            first = self._take_spare()

    def _take_spare(self) -> _FirstRequest | None:
        if not self._spare:
            indices = islice(self._indices, self._stage.prepared_together)
            self._spare.extend(map(self._first_request, indices))
        return self._spare.popleft() if self._spare else None

    async def _send_at_rate(self, group: asyncio.TaskGroup) -> None:
        connections = asyncio.Semaphore(self._most_connections)
        for number in count():
            if not (self._ahead or self._prepare_next()):
                return
            due = self._origin + self._ahead[0][0]
            if due > perf_counter() or number % MOST_SENDS_PER_TURN == 0:
                await asyncio.sleep(0)  # the requests before it leave first
            while due - perf_counter() > SPARE_SECONDS and self._prepare_ahead():
                await asyncio.sleep(0)
            if due > perf_counter():
                await _sleep_until(due)
            self._cost.out_of_files |= connections.locked()
            await connections.acquire()
            task = group.create_task(self._run_conversation(self._ahead.popleft()[1], due))
            task.add_done_callback(lambda _: connections.release())

    def _prepare_ahead(self) -> bool:
        """Prepares one more request unless enough are ready, and returns whether it did.

        A long prompt takes milliseconds to make, which a burst cannot spare.
        """
        if self._ahead and self._ahead[-1][0] - self._ahead[0][0] > MOST_SECONDS_AHEAD:
            return False
        most = min(MOST_REQUESTS_AHEAD, MOST_TOKENS_AHEAD // self._workload.input_tokens.high)
        return len(self._ahead) < most and self._prepare_next()

    def _prepare_next(self) -> bool:
        if upcoming := next(self._schedule, None):
            self._ahead.append((upcoming[1], self._first_request(upcoming[0])))
        return upcoming is not None

    def _first_request(self, index: int) -> _FirstRequest:
        conversation = self._workload.conversation(index)
        return _FirstRequest(index, conversation, self._prepare_turn(index, conversation))

    def _prepare_turn(self, index: int, conversation: Conversation) -> Send:
        cancel_after = math.inf
        if self._load.cancels(index) and not conversation.has_next_turn:
            cancel_after = self._load.cancel_after or self._workload.expected_latency / 2
        headers = self._workload.headers(index)
        return self._channel.prepare(conversation.request(), headers, cancel_after)

    async def _run_conversation(self, first: _FirstRequest, due: float) -> float:
        """Sends each turn until one fails, and returns when the stream is free again."""
        index, conversation, send = first
        while True:
            record = await self._send_turn(index, conversation, send, due)
            if not conversation.has_next_turn:
                return record.ended
            [reply] = read_condensed(self._channel, [record])
            if not reply.served:
                return record.ended
            conversation.advance(reply)
            due = record.ended + conversation.turn.think_seconds
            if due >= self._deadline:
                return due
            send = self._prepare_turn(index, conversation)
            await _sleep_until(due)

    async def _send_turn(
        self, index: int, conversation: Conversation, send: Send, due: float
    ) -> Record:
        if self._queue.waiting_bytes > MOST_UNJUDGED_BYTES:
            await self._wait_for_analysis()
        self._read_overdue()
        self._in_flight += 1
        try:
            record = await send()
        finally:
            self._in_flight -= 1
        self._read_overdue()
        record.index, record.worker = index, self._stage.worker
        record.due, record.origin = due, self._origin
        record.turn = conversation.turn_index + 1 if self._workload.multi_turn else None
        record.ideal_cached = conversation.ideal_cached
        self._queue.add(record)
        await self._abandon_if_down(record)
        return record

    def _read_overdue(self) -> None:
        """Reads the sockets if that is overdue, as when many streams end in one turn of the loop.

        At a rate the sends come first, since they have a schedule to keep.
        """
        if self._load.concurrency:
            running_poller().catch_up()

    async def _wait_for_analysis(self) -> None:
        self._cost.waited_for_analysis = True
        async with self._queue_lock:  # a thousand streams polling would leave analysis no time
            while self._queue.waiting_bytes > MOST_UNJUDGED_BYTES:
                await asyncio.sleep(0.01)

    async def _abandon_if_down(self, record: Record) -> None:
        failure, status = record.exchange.failure, record.exchange.status
        if not (status in ACCOUNT_STATUSES or (failure and failure.kind in HARD_FAILURES)):
            self._hard_failures, self._last_alive = 0, record.ended
            return
        self._hard_failures += 1
        is_long = record.ended - self._last_alive > LONG_OUTAGE_SECONDS
        many = max(MANY_HARD_FAILURES, len(self._stage.slots))
        if self._hard_failures >= (FEW_HARD_FAILURES if is_long else many):
            cause = failure.message if failure else f"HTTP {status}"
            self._cost.abandon_reason = f"{self._hard_failures} requests in a row failed: {cause}"
            await self.stop()


async def _sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - perf_counter())


def _connection_limit() -> int:
    """Returns how many connections may be open, beside the files that the process needs anyway."""
    if sys.platform == "win32":
        return SELECTABLE_SOCKETS
    already_open = len(list(Path("/dev/fd").iterdir()))
    return max(0, raise_file_limit() - already_open - RESERVED_FILES)
