import pytest

from llmconform.harness.bench.measure.throughput import flows, peak_concurrency, steady_window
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
