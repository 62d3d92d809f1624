import pytest

from llmconform.harness.bench.measure.sample import Sample
from llmconform.harness.bench.measure.throughput import peak_concurrency, steady_window
from llmconform.harness.bench.plan import Load


def sample(start, ttft, latency):
    timings = {"ttft_ms": ttft * 1000, "latency_ms": latency * 1000}
    return Sample(0, 0, start, start + latency, 0, 0, 200, None, **timings)


def rate(samples, load):
    return steady_window(samples, load).per_second((each, 1) for each in samples)


@pytest.mark.parametrize("ttft", [0.1, 0.9])
def test_the_ramp_and_the_drain_do_not_dilute_a_rate(ttft):
    samples = [sample(slot / 16 + wave, ttft, 1) for slot in range(8) for wave in range(3)]
    window = steady_window(samples, Load(8))
    assert window.steady
    assert (rate(samples, Load(8)), window.mean_concurrency(samples)) == pytest.approx((8, 8))
    assert peak_concurrency(samples) == 8


def test_a_queueing_server_is_credited_with_its_capacity_and_not_the_offered_rate():
    samples = [sample(n / 4, n * 0.25 + 0.05, n * 0.25 + 0.5) for n in range(200)]
    assert rate(samples, Load(rate=4)) == pytest.approx(2, rel=0.01)


def test_a_single_wave_is_taken_whole():
    samples = [sample(slot / 8, 0.1, 1.625) for slot in range(4)]
    assert not steady_window(samples, Load(4)).steady
    assert rate(samples, Load(4)) == pytest.approx(2)
