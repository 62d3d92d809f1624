import asyncio
import pickle

from llmconform.harness.bench.load import outbox
from llmconform.harness.bench.load.outbox import BATCH_BYTES, PARCEL_BYTES, Outbox
from llmconform.harness.bench.load.record import Record, TimedBody
from llmconform.providers import Exchange, Request


def record(index, size=0, request_bytes=0):
    tape = TimedBody(2**30, bytearray(size))
    return Record(Exchange(Request("/")), 0, 0, tape, request_bytes, index=index)


def indices(parcels):
    return [[each.index for each in pickle.loads(parcel)] for parcel in parcels]


async def test_a_lone_record_does_not_wait_for_a_parcel_to_fill(monkeypatch):
    monkeypatch.setattr(outbox, "PARCEL_SECONDS", 0.001)
    box = Outbox()
    for index in range(2):
        box.add(record(index))
        assert box.take() == []
        await asyncio.sleep(0.002)
        assert indices(box.take()) == [[index]]


async def test_long_replies_and_long_prompts_both_fill_a_parcel():
    box, half = Outbox(), PARCEL_BYTES // 2
    for each in (record(0, half), record(1, half), record(2, 0, PARCEL_BYTES), record(3)):
        box.add(each)
    assert indices(box.take()) == [[0, 1], [2]]
    box.pack()
    assert (indices(box.take()), box.waiting_bytes) == ([[3]], 0)


async def test_a_backlog_is_taken_a_batch_at_a_time():
    box = Outbox()
    for index in range(3):
        box.add(record(index, BATCH_BYTES // 2))
    assert indices(box.take()) == [[0], [1]]
    assert BATCH_BYTES // 2 < box.waiting_bytes < BATCH_BYTES
    assert indices(box.take()) == [[2]]
