"""Where finished records wait to be judged, pickled in parcels, which is quicker than singly."""

import asyncio
import pickle
from collections import deque

from llmconform.harness.bench.load.record import Record

PARCEL_BYTES = 2**19  # packed in under a millisecond, and up to 30 times as large once read
PARCEL_SECONDS = 0.1  # that a record waits for others, at most
BATCH_BYTES = 2**22


class Outbox:
    """`add` and `pack` belong on the event loop. One other thread may `take`."""

    def __init__(self) -> None:
        self._loose: list[Record] = []
        self._loose_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._parcels: deque[bytes] = deque()
        self._bytes_in = self._bytes_out = 0  # each is counted by one thread

    @property
    def waiting_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    def add(self, record: Record) -> None:
        self._loose.append(record)
        self._loose_bytes += record.size
        if self._loose_bytes >= PARCEL_BYTES:
            self.pack()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PARCEL_SECONDS, self.pack)

    def pack(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._loose:
            parcel = pickle.dumps(self._loose, pickle.HIGHEST_PROTOCOL)
            self._bytes_in += len(parcel)
            self._parcels.append(parcel)
        self._loose, self._loose_bytes, self._timer = [], 0, None

    def take(self) -> list[bytes]:
        """The oldest parcels, until they make a batch."""
        parcels, full = [], self._bytes_out + BATCH_BYTES
        while self._parcels and self._bytes_out < full:
            parcels.append(self._parcels.popleft())
            self._bytes_out += len(parcels[-1])
        return parcels
