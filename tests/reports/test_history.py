"""A site's history joins the runs that can be compared, and leaves none out."""

import pytest

from llmconform.harness.store.run import TargetInfo
from llmconform.reports.html.history import history_charts
from tests.reports.test_speed import SEARCH, at_rate, stage
from tests.support.runs import Case, broken, dated, make_run, providers_of


@pytest.fixture
def lines(tmp_path):
    """Returns a chart's lines by label, given each night's items and then its options."""

    def lines(title, *nights):
        reports = []
        for day, (*items, options) in enumerate(nights, 1):
            reports += providers_of(
                make_run(tmp_path / str(day), *items, manifest=dated(day), **options)
            )
        [chart] = (chart for chart in history_charts(reports) if chart.title == title)
        return {line["label"]: [point["y"] for point in line["points"]] for line in chart.series}

    return lines


def test_a_night_with_another_stage_keeps_the_earlier_nights_and_their_fall(lines):
    nights = [(stage(1), stage(8, tpot=slowness), {}) for slowness in (1, 1, 2)]
    found = lines("Throughput", *nights, (stage(1), stage(8), stage(16), {}))
    assert [len(points) for points in found.values()] == [4, 4, 1]
    good, _, slow, _ = found["it, 8 concurrent requests"]
    assert slow < 0.6 * good


def test_every_search_gives_the_rate_that_it_found(lines):
    tried = [{8: True, 8.6: False}, {8: False, 4: True}, {1: False}]
    nights = [(*(at_rate(*one) for one in rates.items()), {"bench": SEARCH}) for rates in tried]
    assert list(lines("Highest rate within the targets", *nights).values()) == [[8, 4, 0]]


def test_another_workload_or_model_starts_a_line_that_says_so(lines):
    shared = stage()
    shared.row["shape"]["shared_prefix"] = 64
    other_model = {"target": TargetInfo("it", "http", "large")}
    found = lines("Throughput", (stage(), {}), (shared, {}), (stage(), other_model), (stage(), {}))
    assert {label.partition(" at a time")[2]: len(own) for label, own in found.items()} == {
        "": 2,
        " (shared prefix changed from 0 to 64)": 1,
        " (model changed to large)": 1,
    }


def test_a_selection_of_cases_has_a_line_of_its_own(lines):
    quick = Case("a/1"), {"every_case": False}
    found = lines("Faults", (Case("a/1"), Case("a/2"), {}), quick, (Case("a/1"), broken("a/2"), {}))
    assert found == {"it, full check": [0, 1], "it, 1 chosen case": [0]}
