import pytest

from llmconform.cli.main import main
from llmconform.harness.bench.calibration.accuracy import (
    fetch_truth,
    running_metronome,
    timing_errors,
)
from tests.harness.bench.running import bench

pytestmark = pytest.mark.slow


def test_the_metronome_obeys_the_rules_and_its_truth_is_what_bench_measures(tmp_path):
    with running_metronome(ttft_ms=50, tpot_ms=20) as url:
        whole = bench(url, tmp_path / "whole", "--requests 1 --no-stream --strict")
        done = bench(url, tmp_path / "streamed", "--concurrency 3 --requests 21 --strict")
        truth = fetch_truth(url)
    assert [result.findings for each in (whole, done) for result in each.run.results()] == [[], []]
    assert whole.stage["latency_ms"]["p50"] >= 109
    assert min(reply["ttft_ms"] for reply in truth["replies"].values()) >= 49
    assert truth["peak_streams"] == 3
    found = timing_errors(done.samples, truth)
    assert found.ttft_ms["n"] == 21
    # A busy host delays most requests, but a clock that is wrong is wrong for all of them.
    assert min(timing_errors([one], truth).ttft_ms["max"] for one in done.samples) < 25


def test_errors_are_taken_request_by_request():
    def reply(name, ttft, tpot):
        return {"reply_id": name, "error": None, "ttft_ms": ttft, "tpot_ms": tpot}

    truth = {"replies": {"a": reply("a", 100, 10), "b": reply("b", 103, 10)}}
    found = timing_errors([reply("a", 103, 10.1), reply("b", 100, 10)], truth)
    assert (found.ttft_ms["p50"], found.tpot_percent["max"]) == (3, 1)


def test_calibrate_prints_the_error_and_can_gate_on_it(capsys):
    assert main(["calibrate", "--concurrency", "2", "--requests", "2", "--tolerance", "1e-9"]) == 1
    assert "first token error ms" in capsys.readouterr().out
