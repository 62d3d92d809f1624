import random

from llmconform.reports.html.charts import workload_charts
from llmconform.reports.html.page import report_html
from llmconform.reports.markdown import providers_markdown
from llmconform.reports.model.providers import join_by_label, read_sources
from tests.support.runs import make_run, simulated_stage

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
    charts = {(group, c.title): c for group, own in workload_charts(providers).items() for c in own}
    [[(alone, _), (crowded, _)]] = points(charts["Across stages", "Each user against all"])
    assert (round(alone), crowded) == (94, 50)
    assert points(charts["c1 by turn", "Cached"]) == [[(1, 0), (2, 50)], [(1, 0), (2, 90)]]
    assert points(charts["c1 over time", "The server's own: cache in use"]) == [[(1, 25)]]
    assert points(charts["c1 over time", "The server's own: house_queue"]) == [[(1, 3)]]
    assert ("c1 over time", "Failures") not in charts
    page = report_html(providers)
    assert ["not told" in page, "45.0%" in page, "<option>c1 by turn" in page] == [True] * 3
    assert "| 2 | 20.0 | 50.0% | 90.0% |" in providers_markdown(providers)


def test_conversations_lead_with_the_cache_of_their_heaviest_clean_stage(tmp_path):
    def stage(streams, share, failed=0):
        shares = {"turns": TURNS, "cached_share": share, "ideal_cached_share": 0.45}
        return simulated_stage(random.Random(0), streams, 32, failed=failed, **shares)

    run = make_run(tmp_path, stage(1, 0.44), stage(8, 0.25), stage(16, 0.45, failed=8))
    providers = join_by_label(read_sources([run]))
    sentence = (
        "At c8, it counted 25.0% of the input tokens as cached, where a perfect cache would give "
        "45.0%. The median first token took 90.0 ms in turn 1 and 20.0 ms in turn 2."
    )
    assert sentence in report_html(providers).partition('id="rules"')[0]
    assert sentence in providers_markdown(providers)


def test_a_stage_with_failures_is_marked_in_every_breakdown(tmp_path):
    stages = [
        simulated_stage(random.Random(0), streams, 32, failed=failed, turns=TURNS)
        for streams, failed in {1: 0, 8: 8}.items()
    ]
    groups = workload_charts(join_by_label(read_sources([make_run(tmp_path, *stages)])))
    [line] = groups["Across stages"][0].series
    assert [point["invalid"] for point in line["points"]] == [False, True]
    charts = [*groups["c8 by turn"], *groups["c8 over time"]]
    assert all(line["label"].endswith("(25% failed)") for c in charts for line in c.series)
