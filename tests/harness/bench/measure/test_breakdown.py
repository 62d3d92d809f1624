import pytest

from llmconform.harness.bench.measure.breakdown import by_slice, by_turn
from tests.support.runs import table_of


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
