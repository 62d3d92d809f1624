"""What a report says of a benchmark in sentences, and of which server is fastest."""

import random

import pytest

from llmconform.reports.html.charts import load_charts
from llmconform.reports.markdown import summary_markdown
from llmconform.reports.model.ranking import rankings
from tests.support.runs import dated, make_run, page_of, providers_of, simulated_stage

SEARCH = {"find_rate": True, "slo": {"ttft": 200.0, "tpot": 20.0}, "attainment": 0.9}
LATE = {"valid": False, "problems": ["The client was the bottleneck."]}


def stage(streams=1, requests=20, **row):
    return simulated_stage(random.Random(0), streams, requests, **row)


def at_rate(rate, met, **row):
    made = stage(stage=f"r{rate}", rate=rate, meets_slo=met, slo_met=float(met), mode="constant")
    made.row.update(concurrency=None, **row)
    return made


def said(run):
    [provider] = providers_of(run)
    [speed] = provider.speed
    return {topic: " ".join(sentences) for topic, sentences in speed.conclusions.items()}


def test_a_stage_with_failures_is_marked_and_supplies_no_figure(tmp_path):
    run = make_run(tmp_path / "run", stage(1), stage(8, failed=6))
    assert said(run)["Throughput"].endswith("with one request at a time.")
    assert said(run)["Figures left out"] == "At 8 concurrent requests, 6 of 20 requests failed."
    [line] = load_charts(providers_of(run))[0].series
    assert [point["tag"] for point in line["points"]] == ["1 at once", "8 at once, 30% failed"]
    assert "8 concurrent requests **(30% failed)**" in summary_markdown(run)


@pytest.mark.parametrize(
    ("stages", "sentences"),
    [
        ([(8, True), (8.6, False)], "at 8 requests a second. It misses them at 8.6 requests a"),
        ([(8, True), (16, False)], "The search ended before it tried a rate between the two."),
        ([(4, True), (8, True)], "No higher rate was tried, so its limit may be far higher."),
        ([(1, False), (0.5, False)], "It met the latency targets at no load that was tried."),
        ([(2, True, LATE)], "There is no answer on the latency targets"),
        ([(8, True), (16, False), (11.3, True, LATE)], "The measurement at 11.3 gave no answer"),
        ([(8, True, {"failed": 2}), (8.6, False)], "a second, though 2 of 20 requests failed."),
        ([(8, True)], "first token within 200 ms and each later token within 20 ms, for 90% of"),
    ],
)
def test_a_search_says_what_happened(tmp_path, stages, sentences):
    made = (at_rate(rate, met, **dict(*row)) for rate, met, *row in stages)
    assert sentences in said(make_run(tmp_path, *made, bench=SEARCH))["Latency targets"]


def test_an_invalid_stage_neither_meets_nor_misses_its_targets(tmp_path):
    page = page_of(make_run(tmp_path, at_rate(2, True, **LATE), bench=SEARCH))
    assert ("Met targets" in page, "The client was the bottleneck." in page) == (False, True)


def test_a_rate_of_conversations_is_not_called_one_of_requests(tmp_path):
    turns = [{"turn": n, "requests": 5, "ttft_ms": 9} for n in range(1, 5)]
    run = make_run(tmp_path, at_rate(3.36, True, workload="text-turns", turns=turns), bench=SEARCH)
    rates = "at 3.36 new conversations a second, or 13.4 requests a second."
    assert rates in said(run)["Latency targets"]


def test_a_trace_is_given_the_rate_that_was_served(tmp_path):
    row = {"workload": "trace", "mode": "trace", "stage": "trace-x2", "requests_per_s": 29.2345}
    run = make_run(tmp_path, at_rate(32.1839, True, **row), bench=SEARCH | {"find_rate": False})
    served = "at 2 times the trace's pace, where it serves 29.2 requests a second."
    assert served in said(run)["Latency targets"]


def test_the_best_throughput_is_of_a_stage_that_met_the_targets(tmp_path):
    stages = [stage(n, 64, meets_slo=n < 16) for n in (1, 4, 16)]
    run = make_run(tmp_path, *stages, bench=SEARCH | {"find_rate": False})
    assert said(run)["Throughput"].endswith("at 4 concurrent requests.")
    assert [chart.targets for chart in load_charts(providers_of(run))] == [[200], [20], []]


def test_a_later_search_replaces_an_earlier_one_whole(tmp_path):
    runs = [
        make_run(tmp_path / "a", at_rate(12, True), bench=SEARCH, manifest=dated(1)),
        make_run(tmp_path / "b", at_rate(6, True), bench=SEARCH, manifest=dated(2)),
    ]
    assert list(providers_of(*runs)[0].stages) == ["r6"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"tpot": 2}, "At 8 concurrent requests, `a` is fastest: "),
        ({"tpot": 0.5}, "`b` is fastest: "),
        ({"tpot": 1.04}, "`a` and `b` are about equally fast: "),
        ({"ttft": 1.04}, "`a` and `b` are too close to rank on the first token: "),
        ({"ttft": 3}, "`a` sends the first token soonest: "),
        ({"output_tokens": 20}, "replies differ in length, so their throughput cannot be compared"),
        ({"asked_input_tokens": 9}, "None can be called fastest"),
        ({"failed": 20}, "None can be called fastest"),
    ],
)
def test_a_server_is_fastest_only_by_a_clear_lead_on_the_same_work(tmp_path, other, words):
    rows = {"a": {}, "b": other}
    runs = [make_run(tmp_path / n, stage(8, 100, **row), target=n) for n, row in rows.items()]
    [paragraph] = rankings(providers_of(*runs))
    assert words in paragraph


def test_searches_are_ranked_by_the_rate_that_they_found(tmp_path):
    runs = [
        make_run(tmp_path / name, at_rate(rate, True), target=name, bench=SEARCH)
        for name, rate in {"a": 4, "b": 9}.items()
    ]
    assert rankings(providers_of(*runs))[0].startswith("`b` holds the highest rate within the")
