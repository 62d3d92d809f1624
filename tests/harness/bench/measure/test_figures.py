import pytest

from llmconform.harness.bench.measure.figures import (
    by_slice,
    by_turn,
    flows,
    peak_concurrency,
    steady_window,
)
from tests.support.runs import table_of


def sample(start, ttft, latency):
    timings = {"ttft_ms": ttft * 1000, "latency_ms": latency * 1000}
    return {"start_s": start, "end_s": start + latency, **timings}


def rate(samples, streams):
    return steady_window(samples, streams).per_second(flows(samples))


@pytest.mark.parametrize("ttft", [0.1, 0.9])
def test_the_ramp_and_the_drain_do_not_dilute_a_rate(ttft):
    samples = table_of(sample(slot / 16 + wave, ttft, 1) for slot in range(8) for wave in range(3))
    window = steady_window(samples, 8)
    assert window.steady
    assert (rate(samples, 8), window.mean_concurrency(samples)) == pytest.approx((8, 8))
    assert peak_concurrency(samples) == 8


def test_a_queueing_server_is_credited_with_its_capacity_and_not_the_offered_rate():
    samples = table_of(sample(n / 4, n * 0.25 + 0.05, n * 0.25 + 0.5) for n in range(200))
    assert rate(samples, None) == pytest.approx(2, rel=0.01)


def test_a_single_wave_is_taken_whole():
    samples = table_of(sample(slot / 8, 0.1, 1.625) for slot in range(4))
    assert not steady_window(samples, 4).steady
    assert rate(samples, 4) == pytest.approx(2)


@pytest.mark.parametrize("latency", [0.05, 0.4, 0.9])
def test_a_rate_that_is_held_is_measured_as_it_was_offered(latency):
    samples = table_of(sample(n / 2, latency / 3, latency) for n in range(6))
    assert rate(samples, None) == pytest.approx(2)


def test_the_last_conversation_going_on_alone_does_not_dilute_a_rate():
    samples = table_of(
        sample(began + turn, 0, 1) | {"turn": turn + 1} for began in (0, 0, 4) for turn in range(4)
    )
    assert rate(samples, 2) == pytest.approx(2)


def served(start, seconds, tokens, ttft_ms=0, **more):
    timings = {"ttft_ms": ttft_ms, "latency_ms": seconds * 1000, "input_tokens": 100}
    return {"start_s": start, "end_s": start + seconds, "output_tokens": tokens, **timings, **more}


def test_tokens_count_when_they_came_and_a_stall_shows():
    failure = {"start_s": 1.5, "end_s": 2.5, "error": "cut"}
    slices = list(by_slice(table_of([served(0, 2, 100), failure, served(3, 1.5, 30, 500)])))
    assert [(s["start_s"], s["seconds"]) for s in slices] == [(0, 1), (1, 1), (2, 1), (3, 1.5)]
    assert [s["output_tokens_per_s"] for s in slices] == [50, 50, 0, 20]
    assert [s["in_flight"] for s in slices] == pytest.approx([1, 1.5, 0.5, 1])
    assert [(s["started"], s["failed"]) for s in slices] == [(1, 0), (1, 0), (0, 1), (1, 0)]
    assert [s["ttft_p50_ms"] for s in slices] == [0, None, None, 500]


def test_an_hour_has_sixty_slices():
    assert len(list(by_slice(table_of([served(0, 3600, 1)])))) == 60


def test_a_turns_cached_share_counts_a_missing_figure_as_none_cached():
    rows = [
        served(0, 1, 1, turn=1),
        served(1, 1, 1, turn=2),
        served(1, 1, 1, turn=2, cached_tokens=80),
    ]
    assert [turn["cached_share"] for turn in by_turn(table_of(rows))] == [None, 0.4]
