"""The summary of a benchmark, which comes before a report's charts and tables."""

import random

import pytest

from llmconform.reports.html.charts import load_charts
from llmconform.reports.html.page import HistoryEntry
from llmconform.reports.html.site import history_charts
from llmconform.reports.markdown import summary_markdown
from llmconform.reports.model.providers import join_by_label, read_sources
from tests.support.runs import Case, make_run, simulated_stage

SEARCH = {"find_rate": True, "slo": {"ttft": 200.0, "tpot": 20.0}, "attainment": 0.99}
TARGETS = "the targets (ttft 200 ms, tpot 20 ms, for 99% of requests)"


def stage(streams=1, **row):
    return simulated_stage(random.Random(0), streams, requests=20, **row)


def at_rate(rate, met):
    made = stage(stage=f"r{rate}", rate=rate, meets_slo=met, slo_met=float(met))
    made.row["concurrency"] = None
    return made


def dated(day):
    return {"started": f"2026-01-{day:02}T12:00:00+00:00"}


def test_a_stage_with_failures_is_marked_and_is_no_headline(tmp_path):
    run = make_run(tmp_path / "run", stage(1), stage(8, failed=6))
    [provider] = join_by_label(read_sources([run]))
    [speed] = provider.speed
    assert (speed.fastest["stage"], speed.caveats) == ("c1", ["c8: 30% failed"])
    assert [p["tag"] for p in load_charts([provider])[0].series[0]["points"]] == [
        "c1",
        "c8 30% failed",
    ]
    assert "6 of 40 requests failed" in provider.reasons_text
    assert "`c8` **30% failed**" in summary_markdown(run)


@pytest.mark.parametrize(
    ("tried", "sentence"),
    [
        (
            {8: True, 8.6: False},
            f"It holds 8 requests a second within {TARGETS}. It missed them at 8.6.",
        ),
        ({8: True, 16: False}, "It missed them at 16, and nothing between was tried."),
        ({4: True, 8: True}, "No higher rate was validly measured"),
        ({1: False, 0.5: False}, f"No rate tried met {TARGETS}."),
    ],
)
def test_a_search_names_its_targets_and_how_far_it_got(tmp_path, tried, sentence):
    run = make_run(tmp_path / "run", *(at_rate(*pair) for pair in tried.items()), bench=SEARCH)
    assert sentence in summary_markdown(run)


def test_a_later_search_replaces_an_earlier_one_whole(tmp_path):
    runs = [
        make_run(tmp_path / "a", at_rate(12, True), bench=SEARCH, manifest=dated(1)),
        make_run(tmp_path / "b", at_rate(6, True), bench=SEARCH, manifest=dated(2)),
    ]
    [provider] = join_by_label(read_sources(runs))
    assert list(provider.stages) == ["r6"]
    assert [speed.targets_met[:11] for speed in provider.speed] == ["It holds 6 "]


def test_history_joins_only_runs_that_compare(tmp_path):
    runs = [
        make_run(tmp_path / "a", Case("a/1"), manifest=dated(1)),
        make_run(tmp_path / "b", Case("a/1"), every_case=False, quick=True, manifest=dated(2)),
        make_run(tmp_path / "c", stage(), manifest=dated(3)),
        make_run(tmp_path / "d", stage(asked_output_tokens=500), manifest=dated(4)),
    ]
    entries = [
        HistoryEntry(join_by_label(read_sources([run]))[0], run.manifest.started, "")
        for run in runs
    ]
    charts = history_charts(join_by_label(read_sources(runs)), entries)
    labels = {chart.title: [line["label"] for line in chart.series] for chart in charts}
    assert labels["Conformance"] == ["it", "it, quick"]
    assert labels["Throughput"] == [f"it, c1, 100 tokens in and {n} out" for n in (50, 500)]
