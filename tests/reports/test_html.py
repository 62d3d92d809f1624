"""The content of the HTML report. Its behaviour in a browser is tested in test_browser.py."""

import random
import sys

import pytest

from llmconform.harness.results import Finding, Level
from llmconform.harness.store.run import TargetInfo
from llmconform.reports.html.charts import distribution_charts, load_charts
from llmconform.reports.html.page import report_html
from llmconform.reports.model.findings import rule_reports
from llmconform.reports.model.timings import case_timings
from tests.support import commands
from tests.support.runs import (
    REPEATED_ROLE,
    Case,
    broken,
    make_run,
    providers_of,
    simulated_stage,
    stopped,
    streamed,
)

SLIP = Finding("model.follows-prompt", Level.MODEL, "it said something else")


@pytest.mark.parametrize(
    ("items", "options", "word"),
    [
        ([Case("a/1", extra=[SLIP])], {}, "Passes"),
        ([Case("a/1")], {"every_case": False}, "Passes the cases that ran"),
        ([Case("a/1")], {"finished": False}, "Incomplete"),
        ([Case("a/1"), stopped("a/2", "error")], {}, "Incomplete"),
        ([], {}, "Incomplete"),
        ([Case("a/1")], {"require": ["tools"]}, "Fails"),
        ([broken(waived="known")], {}, "Passes with waivers"),
        ([broken()], {"finished": False}, "Fails"),
        ([simulated_stage(random.Random(0), requests=1)], {}, "No fault under load"),
    ],
)
def test_only_a_whole_clean_run_simply_passes(tmp_path, items, options, word):
    page = report_html(providers_of(make_run(tmp_path / "run", *items, **options)))
    assert f">{word}</span>" in page


def test_runs_join_by_label_and_a_later_case_replaces_an_earlier_one(tmp_path):
    early = {"started": "2020-01-01T00:00:00+00:00"}
    later = make_run(tmp_path / "later", Case("a/mended"), Case("a/added"))
    earlier = make_run(tmp_path / "earlier", broken("a/mended"), broken("a/kept"), manifest=early)
    it, other = providers_of(later, make_run(tmp_path / "other", target="other"), earlier)
    outcomes = {result.case: result.outcome for result in it.checks}
    assert outcomes == {"a/added": "pass", "a/kept": "fail", "a/mended": "pass"}
    assert ([rule.cases for rule in it.summary.broken], other.name) == ([["a/kept"]], "other")


def test_mixing_models_under_one_label_is_pointed_out(tmp_path):
    runs = [
        make_run(tmp_path / model, Case(f"a/{model}"), target=TargetInfo("it", "http", model))
        for model in ("small", "large")
    ]
    assert "different models" in report_html(providers_of(*runs))


def test_broken_rules_come_worst_first(tmp_path):
    rare = Finding("a.rare", Level.MUST, "once")
    should = Finding("a.should", Level.SHOULD, "often")
    cases = [broken(f"a/{n}", extra=[SLIP, should]) for n in range(2)]
    run = make_run(tmp_path / "run", *cases, Case("a/last", extra=[should, rare]))
    order = [report.id for report in rule_reports(providers_of(run))]
    assert order == [REPEATED_ROLE, "a.rare", "a.should", SLIP.rule]


def test_a_long_stream_is_cut_down_to_its_ends_and_the_offending_event(tmp_path):
    exchange = streamed(*["x" * 1000] * 500)
    finding = Finding("mine.own", Level.MUST, "here", exchange.id, event=250)
    providers = providers_of(
        make_run(tmp_path / "run", Case("a/1", [exchange], findings=[finding]))
    )
    timeline = rule_reports(providers)[0].occurrences[0].evidence.timeline
    assert [event.number for event in timeline if event.offending] == [250]
    assert sum(1 + event.left_out for event in timeline) == len(exchange.reads)
    assert timeline[-1].text == "[DONE]"
    assert sum(len(event.text) for event in timeline) < 10_000


def test_each_case_has_its_latency_first_token_and_token_rate(tmp_path):
    run = make_run(tmp_path / "run", Case("a/1"), stopped("a/2", "unsupported"))
    expected = {"latency_ms": 250, "ttft_ms": 110, "tokens_per_s": 40}
    [provider] = providers_of(run)
    assert case_timings([provider.checks]).by_case == {(0, "a/1"): expected}


def test_charts_agree_with_the_stage_and_mark_an_invalid_one(tmp_path):
    draw = random.Random(0)
    stages = [simulated_stage(draw, 8, valid=False), simulated_stage(draw, 1)]
    providers = providers_of(make_run(tmp_path / "run", *stages))
    points = load_charts(providers)[0].series[0]["points"]
    assert [point["invalid"] for point in points] == [False, True]
    [curve] = distribution_charts(providers, case_timings([providers[0].checks]))[
        "8 concurrent requests"
    ][0].series
    [median] = [point for point in curve["points"] if point["y"] == 50]
    spread = stages[0].row["ttft_ms"]
    assert [median[key] for key in ("x", "low", "high")] == [spread["p50"], *spread["ci"]["p50"]]
    assert curve["label"] == "it (invalid)"


def test_a_benchmarks_report_imports_nothing_heavy(tmp_path):
    run = make_run(tmp_path / "run", simulated_stage(random.Random(0), requests=1))
    python = [sys.executable, "-X", "importtime", "-m", "llmconform.cli"]
    done = commands.run(*python, "report", run.path, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, imported & {"jinja2", "pandas", "numpy", "openai"}) == (0, {"jinja2"})


def test_one_provider_in_three_apis_is_one_provider(tmp_path):
    labels = {"chat": "it", "responses": "it+responses", "messages": "it+messages"}
    runs = [
        make_run(tmp_path / api, Case("a/1"), target=TargetInfo(label, "http", dialect=api))
        for api, label in labels.items()
    ]
    assert "<h1>What works on it</h1>" in report_html(providers_of(*runs))


@pytest.mark.parametrize(("settings", "said"), [({}, False), ({"upstream": 8000}, True)])
def test_a_gateways_page_says_that_no_model_ran(tmp_path, settings, said):
    page = report_html(providers_of(make_run(tmp_path, Case("a/1"), **settings)))
    assert ("stood behind it, so no real model ran" in page) == said
