import random

from llmconform.reports.html.page import report_html
from llmconform.reports.html.traffic import traffic_charts
from llmconform.reports.markdown import subjects_markdown
from llmconform.reports.model.providers import join, read_sources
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
    subjects = join(read_sources([make_run(tmp_path, *stages)]))
    charts = {(group, c.title): c for group, own in traffic_charts(subjects).items() for c in own}
    [[(alone, _), (crowded, _)]] = points(charts["Across stages", "Each user against all"])
    assert (round(alone), crowded) == (94, 50)
    assert points(charts["c1 by turn", "Cached"]) == [[(1, 0), (2, 50)], [(1, 0), (2, 90)]]
    assert points(charts["c1 over time", "The server's own: cache in use"]) == [[(1, 25)]]
    assert points(charts["c1 over time", "The server's own: house_queue"]) == [[(1, 3)]]
    assert ("c1 over time", "Failures") not in charts
    page = report_html(subjects)
    assert ["not told" in page, "45.0%" in page, "<option>c1 by turn" in page] == [True] * 3
    assert "| 2 | 20.0 | 50.0% | 90.0% |" in subjects_markdown(subjects)
