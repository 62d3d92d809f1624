"""A run of `serve --out`, as first written. Never edit or regenerate it."""

from pathlib import Path

from llmconform.cli.main import main
from llmconform.harness.bench.workload.traces import read_trace
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.summary import summarise

STORED = Path(__file__).parent / "serve"


def test_it_opens_whole():
    targets = summarise(Run.open(STORED)).targets
    assert [
        (t.info.dialect, t.traffic, [(b.rule, b.count) for b in t.broken]) for t in targets
    ] == [
        ("chat", 3, [("stream.role-once", 2)]),
        ("responses", 1, []),
    ]
    assert len(read_trace(str(STORED)).trace.rows) == 4


def test_its_report_rates_no_feature(tmp_path):
    assert main(["report", str(STORED), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "An application sent it 3 requests." in page
    assert 'id="features"' not in page


def test_it_is_judged_again_but_is_no_baseline():
    assert main(["judge", str(STORED)]) == 1
    assert main(["compare", str(STORED), str(STORED)]) == 2
