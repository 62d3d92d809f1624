"""Sends one worker's share of a stage, on time, and keeps the raw records."""

import asyncio
import math
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from time import perf_counter, thread_time
from typing import NamedTuple

from llmconform.harness.bench.http.poller import running_poller
from llmconform.harness.bench.load.channel import Channel, Send
from llmconform.harness.bench.load.clock import sleep_until
from llmconform.harness.bench.load.garbage import few_collections
from llmconform.harness.bench.load.outbox import BATCH_BYTES, Outbox
from llmconform.harness.bench.load.record import Record
from llmconform.harness.bench.plan import Load
from llmconform.harness.bench.workload.conversations import Conversation
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import ACCOUNT_STATUSES
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import FailureKind
from llmconform.providers.core.open_files import raise_file_limit

RAMP_STEP = 0.004  # seconds between two streams' starts, at most
LEAD = 0.002  # lets the first request be made ready before it is due
CATCH_UP = 16  # overdue requests sent in one turn of the loop, at most
MANY_STREAMS, LONG_REPLY = 32, 0.2  # from which a stream can spare a nap at its end, in seconds
SPARE_TIME = 0.01  # before the next send, in which a later request may be made
MOST_AHEAD, TOKENS_AHEAD, SECONDS_AHEAD = 256, 2 * 10**6, 30
MOST_TOGETHER, TOKENS_TOGETHER = 16, 2**14
MOST_WARM_LINKS = 1024
RESERVED_FILES, SELECTABLE_SOCKETS = 12, 448
MOST_UNJUDGED_BYTES = 2**25  # beyond which no request is sent, so that memory stays bounded
# A stage is abandoned after this many dead ends in a row, or after fewer that took this long.
MANY_DEAD_ENDS, FEW_DEAD_ENDS, PATIENCE = 50, 3, 30.0
DEAD_ENDS = (FailureKind.UNREACHABLE, FailureKind.TIMEOUT, FailureKind.OVERSIZE)


@dataclass(frozen=True)
class WorkerLoad:
    load: Load
    workload: Workload
    expected_latency: float = 0.0  # seconds
    worker: int = 0
    workers: int = 1

    @property
    def name(self) -> str:
        """Plain text and a file's prompts go by the load alone."""
        return re.sub(r"^(text|file)-", "", f"{self.workload.name}-{self.load.name}")

    @property
    def slots(self) -> range:
        return range(self.worker, self.load.concurrency or 0, self.workers)

    @property
    def ramp(self) -> float:
        """By default short enough that every stream is open before the first one ends."""
        if self.load.ramp is not None:
            return self.load.ramp
        return min(self.expected_latency / 2, RAMP_STEP * (self.load.concurrency or 0))

    @property
    def streams(self) -> float:
        """About how many of this worker's requests will be in flight."""
        return len(self.slots) or (self.load.rate or 0) * self.expected_latency / self.workers

    @property
    def made_together(self) -> int:
        """Requests are made quicker in a row, but only short ones that will leave soon can be."""
        short = TOKENS_TOGETHER // self.workload.input_tokens.high
        most = min(MOST_TOGETHER, len(self.slots) // MOST_TOGETHER, short)
        return max(1, most) if self.workload.is_synthetic and not self.workload.dialogue else 1

    def owns(self, index: int) -> bool:
        """Workers get requests in proportion to their streams, so that they finish together."""
        return index % (self.load.concurrency or self.workers) % self.workers == self.worker

    def indices(self) -> Iterator[int]:
        load = self.load
        every = count() if load.requests is None else range(load.warmup + load.requests)
        return filter(self.owns, every)

    def schedule(self) -> Iterator[tuple[int, float]]:
        """Each request of a rate, with when it is due."""
        arrivals = islice(self.load.arrivals(), self.load.warmup + (self.load.requests or 0))
        return ((index, offset) for index, offset in enumerate(arrivals) if self.owns(index))


@dataclass
class ClientCost:
    """What a share cost the client."""

    cpu_seconds: float = 0.0
    cpu_share: float = 0.0  # of one core
    lag_ms: Counter[float] = field(default_factory=Counter)
    gave_up: str | None = None
    outran_judging: bool = False
    out_of_files: bool = False


@dataclass(frozen=True)
class WorkerNews:
    """A worker's news since its last batch."""

    parcels: list[bytes]  # each a pickled list of records
    in_flight: int
    effort: ClientCost | None  # in the last batch


class _Opening(NamedTuple):
    number: int
    conversation: Conversation
    send: Send  # its first turn


class Driver:
    """`run` and `prepare` belong on the event loop; `batch` may be called from any thread."""

    def __init__(
        self, share: WorkerLoad, channel: Channel, read: Callable[[Record], Reply]
    ) -> None:
        self._share, self._channel, self._read = share, channel, read
        self._indices, self._schedule = share.indices(), share.schedule()
        self._ahead: deque[tuple[float, _Opening]] = deque()  # each with when it is due
        self._spare: deque[_Opening] = deque()  # for the next streams that come free
        self._outbox, self._watching_outbox = Outbox(), asyncio.Lock()
        self._effort, self._finished = ClientCost(), False
        self._in_flight = self._dead_ends = 0
        self._origin = self._last_alive = 0.0
        self._deadline = math.inf
        self._sending: asyncio.Task[None] | None = None
        self._most_links = _link_allowance()

    async def prepare(self) -> None:
        share, load = self._share, self._share.load
        rate = load.rate and load.rate / share.workers
        links = len(share.slots)
        if max(1, links) > self._most_links:
            raise SetupError(
                f"`ulimit -n` leaves room for {self._most_links:,} connections, and the stage "
                f"{share.name} needs more. "
                "Raise it, or add --processes."
            )
        if rate:
            burst = share.workload.trace.largest_tie if share.workload.trace else 0
            links = min(math.ceil(share.streams) + burst, MOST_WARM_LINKS, self._most_links)
            while self._open_ahead():
                pass
        else:
            share.workload.request(0)  # what every prompt is cut from is made on first use
        most = load.warmup + load.requests if load.requests else links
        await self._channel.warm(min(links, most), rate)

    async def run(self) -> None:
        share, poller = self._share, running_poller()
        if self._channel.is_remote:  # otherwise it would only take time from the model
            poller.heartbeat.start(self._effort.lag_ms)
        poller.naps = share.streams >= MANY_STREAMS and share.expected_latency > LONG_REPLY
        self._origin = self._last_alive = perf_counter() + LEAD
        cpu = thread_time()
        self._sending = asyncio.create_task(self._send_all())
        try:
            with few_collections(share.streams):
                await asyncio.wait([self._sending])
            self._effort.cpu_seconds = spent = thread_time() - cpu
            self._effort.cpu_share = spent / (perf_counter() - self._origin + LEAD)
            with suppress(asyncio.CancelledError):
                self._sending.result()
        except* SetupError as errors:  # such as credentials that have expired
            self._effort.gave_up = str(errors.exceptions[0])
        finally:
            poller.heartbeat.stop()
            self._outbox.pack()
            await self._channel.cool()
        self._finished = True

    async def stop(self) -> None:
        """Abandons the requests in flight, which then count neither way."""
        if self._sending:
            self._sending.cancel()

    @property
    def is_behind(self) -> bool:
        """Whether more than a batch of records is waiting."""
        return self._outbox.waiting_bytes > BATCH_BYTES

    def batch(self) -> WorkerNews:
        finished = self._finished  # read first, so that no record is left behind
        parcels = self._outbox.take()
        effort = self._effort if finished and not self._outbox.waiting_bytes else None
        return WorkerNews(parcels, self._in_flight, effort)

    async def _send_all(self) -> None:
        share, streams = self._share, self._share.load.concurrency
        async with asyncio.TaskGroup() as group:
            if not streams:
                await self._keep_rate(group)
            for slot in share.slots:
                if (first := next(self._indices, None)) is not None:
                    group.create_task(self._keep_stream(first, share.ramp * slot / (streams or 1)))

    async def _keep_stream(self, first: int, delay: float) -> None:
        due, load = self._origin + delay, self._share.load
        await sleep_until(due - LEAD)
        opening: _Opening | None = self._open(first)
        while opening and due < self._deadline:
            await sleep_until(due)
            if opening.number >= load.warmup and load.duration:
                self._deadline = min(self._deadline, due + load.duration)
            due = await self._converse(opening, due)
            opening = self._next_opening()

    def _next_opening(self) -> _Opening | None:
        if not self._spare:
            self._spare.extend(map(self._open, islice(self._indices, self._share.made_together)))
        return self._spare.popleft() if self._spare else None

    async def _keep_rate(self, group: asyncio.TaskGroup) -> None:
        links = asyncio.Semaphore(self._most_links)
        for number in count():
            if not (self._ahead or self._open_next()):
                return
            due = self._origin + self._ahead[0][0]
            if due > perf_counter() or number % CATCH_UP == 0:
                await asyncio.sleep(0)  # the requests before it leave first
            while due - perf_counter() > SPARE_TIME and self._open_ahead():
                await asyncio.sleep(0)
            if due > perf_counter():
                await sleep_until(due)
            self._effort.out_of_files |= links.locked()
            await links.acquire()
            task = group.create_task(self._converse(self._ahead.popleft()[1], due))
            task.add_done_callback(lambda _: links.release())

    def _open_ahead(self) -> bool:
        """A long prompt takes milliseconds to make, which a burst cannot spare."""
        if self._ahead and self._ahead[-1][0] - self._ahead[0][0] > SECONDS_AHEAD:
            return False
        most = min(MOST_AHEAD, TOKENS_AHEAD // self._share.workload.input_tokens.high)
        return len(self._ahead) < most and self._open_next()

    def _open_next(self) -> bool:
        if upcoming := next(self._schedule, None):
            self._ahead.append((upcoming[1], self._open(upcoming[0])))
        return upcoming is not None

    def _open(self, index: int) -> "_Opening":
        conversation = self._share.workload.conversation(index)
        return _Opening(index, conversation, self._ready(index, conversation))

    def _ready(self, index: int, conversation: Conversation) -> Send:
        """A conversation that is to be cancelled gets as far as its last turn."""
        share, patience = self._share, math.inf
        if share.load.cancels(index) and not conversation.goes_on:
            patience = share.load.cancel_after or share.expected_latency / 2
        return self._channel.ready(conversation.request(), share.workload.headers(index), patience)

    async def _converse(self, opening: "_Opening", due: float) -> float:
        """Gives the moment at which its last reply ended. A failed turn is the last."""
        index, conversation, send = opening
        while True:
            record = await self._request(index, conversation, send, due)
            if not (conversation.goes_on and (reply := self._read(record)).served):
                return record.ended
            conversation.advance(reply)
            due = record.ended + conversation.cue.think
            if due >= self._deadline:
                return due
            send = self._ready(index, conversation)
            await sleep_until(due)

    async def _request(
        self, index: int, conversation: Conversation, send: Send, due: float
    ) -> Record:
        if self._outbox.waiting_bytes > MOST_UNJUDGED_BYTES:
            await self._wait_for_judging()
        self._catch_up()
        self._in_flight += 1
        try:
            record = await send()
        finally:
            self._in_flight -= 1
        self._catch_up()
        record.index, record.worker = index, self._share.worker
        record.due, record.origin = due, self._origin
        record.turn = conversation.turn + 1 if self._share.workload.dialogue else None
        record.ideal_cached = conversation.ideal_cached
        self._outbox.add(record)
        await self._note_outcome(record)
        return record

    def _catch_up(self) -> None:
        """Many streams may end or begin in one turn of the loop, and no read may wait for them.

        At a rate, the sends come first: they have a schedule to keep.
        """
        if self._share.load.concurrency:
            running_poller().catch_up()

    async def _wait_for_judging(self) -> None:
        """Only one stream keeps looking, since a thousand would leave no time to judge in."""
        self._effort.outran_judging = True
        async with self._watching_outbox:
            while self._outbox.waiting_bytes > MOST_UNJUDGED_BYTES:
                await asyncio.sleep(0.01)

    async def _note_outcome(self, record: Record) -> None:
        failure, status = record.exchange.failure, record.exchange.status
        if not (status in ACCOUNT_STATUSES or (failure and failure.kind in DEAD_ENDS)):
            self._dead_ends, self._last_alive = 0, record.ended
            return
        self._dead_ends += 1
        slow = record.ended - self._last_alive > PATIENCE and self._dead_ends >= FEW_DEAD_ENDS
        if slow or self._dead_ends >= max(MANY_DEAD_ENDS, len(self._share.slots)):
            cause = failure.message if failure else f"HTTP {status}"
            self._effort.gave_up = f"{self._dead_ends} requests in a row failed: {cause}"
            await self.stop()


def _link_allowance() -> int:
    """How many connections there is room for, beside the files that the process needs anyway."""
    if sys.platform == "win32":
        return SELECTABLE_SOCKETS
    already_open = len(list(Path("/dev/fd").iterdir()))
    return max(0, raise_file_limit() - already_open - RESERVED_FILES)
