import random

from llmconform.reports.html.charts import stage_charts, sweep_charts
from llmconform.reports.html.page import report_html
from llmconform.reports.markdown import providers_markdown
from llmconform.reports.model.providers import join_by_label, read_sources
from tests.support.runs import make_run, simulated_stage

ALONE = "One request at a time"
TURNS = [
    {"turn": 1, "ttft_ms": 90, "cached_share": 0.0, "ideal_cached_share": 0.0},
    {"turn": 2, "ttft_ms": 20, "cached_share": 0.5, "ideal_cached_share": 0.9},
]


def points(chart):
    return [[(point["x"], point["y"]) for point in line["points"]] for line in chart.series]


def test_each_breakdown_that_a_run_has_is_drawn(tmp_path):
    shares = {"turns": TURNS, "cached_share": None, "ideal_cached_share": 0.45}
    stages = [simulated_stage(random.Random(0), n, 32, scatter=0, **shares) for n in (1, 16)]
    stages[0].row["slices"][1]["server"] = {"cache_usage": 0.25, "house_queue": 3}
    providers = join_by_label(read_sources([make_run(tmp_path, *stages)]))
    groups = {kind: own[ALONE] for kind, own in stage_charts(providers).items()}
    charts = {(kind, chart.title): chart for kind, own in groups.items() for chart in own}
    [[(alone, _), (crowded, _)]] = points(sweep_charts(providers)[0])
    assert (round(alone), crowded) == (94, 50)
    assert points(charts["By turn", "Cached"]) == [[(1, 0), (2, 50)], [(1, 0), (2, 90)]]
    assert points(charts["Over time", "The server's own: cache in use"]) == [[(1, 25)]]
    assert points(charts["Over time", "The server's own: house_queue"]) == [[(1, 3)]]
    assert ("Over time", "Failures") not in charts
    page = report_html(providers)
    assert all(text in page for text in ("not reported", "45.0%", "Time to first token: median"))
    assert "| 2 | 20.0 | 50.0% | 90.0% |" in providers_markdown(providers)


def test_conversations_lead_with_the_cache_of_their_heaviest_clean_stage(tmp_path):
    def stage(streams, share, failed=0):
        shares = {"turns": TURNS, "cached_share": share, "ideal_cached_share": 0.45}
        return simulated_stage(random.Random(0), streams, 32, failed=failed, **shares)

    run = make_run(tmp_path, stage(1, 0.44), stage(8, 0.25), stage(16, 0.45, failed=8))
    providers = join_by_label(read_sources([run]))
    sentence = (
        "It reports 25.0% of the input as cached, where a perfect cache would hold 45.0%. At 8 "
        "concurrent requests, the first token takes 90.0 ms in turn 1 and 20.0 ms in turn 2."
    )
    assert sentence in report_html(providers).partition('id="speed"')[0]
    assert sentence in providers_markdown(providers)


def test_a_stage_with_failures_is_marked_in_every_breakdown(tmp_path):
    stages = [
        simulated_stage(random.Random(0), streams, 32, failed=failed, turns=TURNS)
        for streams, failed in {1: 0, 8: 8}.items()
    ]
    providers = join_by_label(read_sources([make_run(tmp_path, *stages)]))
    [line] = sweep_charts(providers)[0].series
    assert [point["invalid"] for point in line["points"]] == [False, True]
    charts = [c for own in stage_charts(providers).values() for c in own["8 concurrent requests"]]
    assert all(line["label"].endswith("(25% failed)") for c in charts for line in c.series)


def test_a_perfect_cache_is_not_drawn_for_a_provider_that_reports_none(tmp_path):
    turns = [turn | {"cached_share": None} for turn in TURNS]
    run = make_run(tmp_path, simulated_stage(random.Random(0), 1, 32, turns=turns))
    charts = stage_charts(join_by_label(read_sources([run])))["By turn"][ALONE]
    assert [chart.title for chart in charts] == ["Time to first token"]
