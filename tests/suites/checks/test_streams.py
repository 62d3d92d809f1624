"""The timing checks, on a made-up clock."""

from random import Random

import pytest

from llmconform.harness.sending.capabilities import Capabilities
from llmconform.suites.checks import streams
from tests.support.scripted_client import reworded, scripted_client, verdict


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    async def skip(_):
        pass

    monkeypatch.setattr(streams, "sleep", skip)


def timed(arrival, *switches, **options):
    """Returns a client whose events come when `arrival(exchange, position, total)` says."""

    def retime(exchange):
        total = len(exchange.reads)
        times = sorted(arrival(exchange, position, total) for position in range(total))
        exchange.reads = [r._replace(at=at) for r, at in zip(exchange.reads, times, strict=True)]

    def instant(body):
        return reworded(body, "slowly", "on")

    return scripted_client(*switches, before=instant, after=retime, **options)


@pytest.mark.parametrize(
    ("arrival", "expected"),
    [
        (lambda _, n, total: 0.001, "pass"),
        (lambda _, n, total: 0.2 + 0.02 * n, "pass"),
        (lambda _, n, total: 30 + 0.0001 * n, "pass"),
        (lambda _, n, total: 60 + 0.01 * n, "pass"),
        (lambda _, n, total: 0.02 * min(total, n - n % 16 + 16), "pass"),
        (lambda _, n, total: 0.02 * total, "stream.incremental"),
        (lambda _, n, total: 30 + 0.002 * total, "stream.incremental"),
        (lambda _, n, total: 0.02 * total * (n > 0), "stream.incremental"),
    ],
    ids=["instant", "paced", "queued", "slow", "batched", "held", "held-far-off", "role-first"],
)
async def test_only_a_burst_that_waits_for_the_end_is_buffering(arrival, expected):
    assert await verdict(streams.check_incremental, timed(arrival), 48) == expected


async def test_a_wait_for_hidden_reasoning_is_not_buffering():
    client = timed(lambda _, n, total: 0.02 * total, capabilities=Capabilities(reasons=True))
    assert await verdict(streams.check_incremental, client, 48) == "inconclusive"


def loaded(seed):
    """Returns a client of an instant server, where one request in five queues for up to 10 s."""

    def arrival(exchange, n, total):
        chance = Random(f"{seed} {numbers.setdefault(exchange.id, len(numbers))}")
        return chance.uniform(0, 10 if chance.random() < 0.2 else 0.1) + 0.0001 * n

    numbers = {}
    return timed(arrival)


@pytest.mark.parametrize("seed", range(2))
async def test_a_loaded_server_is_not_blamed(seed):
    assert await verdict(streams.check_incremental, loaded(seed), 48) == "pass"
    assert await verdict(streams.check_disconnect, loaded(seed)) == "pass"


def holding(slots, seconds, *switches):
    """Returns a client whose abandoned streams keep their slots until a request has waited."""
    held, waits = [], {}

    def arrival(exchange, n, total):
        if exchange.id not in waits:
            waits[exchange.id] = seconds if len(held) >= slots else 0
            if waits[exchange.id]:
                held.clear()
            held.extend([exchange.id] if exchange.failure else [])
        return waits[exchange.id] + 0.05 + 0.04 * n

    return timed(arrival, *switches)


@pytest.mark.parametrize(
    ("slots", "seconds", "expected"),
    [
        (1, 10, "stream.stops-on-disconnect"),
        (4, 10, "stream.stops-on-disconnect"),
        (1, 1, "pass"),  # it takes a second to notice, of the ten that the reply would need
        (64, 10, "pass"),
    ],
)
async def test_a_held_slot_is_told_from_a_late_cancellation(slots, seconds, expected):
    assert await verdict(streams.check_disconnect, holding(slots, seconds)) == expected


async def test_a_held_slot_shows_when_the_model_stops_early():
    client = holding(1, 0.9, "weak-model")
    assert await verdict(streams.check_disconnect, client) == "stream.stops-on-disconnect"
