"""A run in the Responses API, as the first release that spoke it wrote it. Never edit it."""

from pathlib import Path

from llmconform.cli.main import main
from llmconform.harness.reply import Reply
from llmconform.harness.store.run import Run

STORED = Path(__file__).parent / "responses"


def test_it_opens_whole():
    run = Run.open(STORED)
    assert [(one.name, one.dialect) for one in run.manifest.targets] == [
        ("old+responses", "responses")
    ]
    results = {result.case: result for result in run.results()}
    [finding] = results["responses/sdk-tool-call[stream]"].findings[:1]
    assert (finding.rule, finding.path) == ("responses.item-stable", "item_id")
    assert Reply(run.exchanges[finding.exchange]).calls[0].name == "get_time"
    made, fetched = (
        Reply(run.exchanges[id]) for id in results["responses/retrieve[plain]"].exchanges
    )
    assert (fetched.request.method, fetched.id) == ("GET", made.id)


def test_the_commands_take_it(tmp_path):
    run, report = str(STORED), tmp_path / "report.html"
    assert main(["judge", run]) == 1
    assert main(["compare", run, run]) == 0
    assert main(["report", run, "--out", str(report)]) == 0
    assert "Responses API" in report.read_text("utf-8")
