"""Run folders and settings as the first release wrote them. Never edit or regenerate these."""

from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.config.settings import load_settings
from llmconform.harness.reply import Reply
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import read_stages
from llmconform.harness.verdict.summary import summarise
from llmconform.harness.waivers import Waiver

STORED = Path(__file__).parent / "1"


def test_a_check_opens_whole():
    run = Run.open(STORED / "check")
    results = {result.case: result for result in run.results()}
    assert {case: result.outcome for case, result in results.items()} == {
        "chat/basic[plain]": "pass",
        "chat/basic[stream]": "waived",
        "chat/image[plain]": "unsupported",
        "errors/malformed-json[not-utf8]": "pass",
        "tools/named-choice[plain]": "pass",
    }
    [finding] = results["chat/basic[stream]"].findings
    assert (finding.rule, finding.event, finding.waived) == ("stream.role-once", 2, "Known.")
    assert Reply(run.exchanges[finding.exchange]).output_times
    [malformed] = results["errors/malformed-json[not-utf8]"].exchanges
    assert run.exchanges[malformed].request.raw == b'{"\xff": 1}'
    assert summarise(run).exit_status == 0


def test_a_benchmark_opens_whole():
    stage = read_stages(Run.open(STORED / "bench"))["scripted"]["c2"]
    assert (stage.row["requests"], stage.row["output_tokens"], stage.row["valid"]) == (6, 4, True)
    assert len(stage.values("ttft_ms")) == 6


@pytest.mark.parametrize("name", ["check", "bench"])
def test_the_commands_take_a_stored_run(name, tmp_path):
    run, report = str(STORED / name), tmp_path / "report.html"
    assert main(["judge", run]) == 0
    assert main(["compare", run, run]) == 0
    assert main(["report", run, "--out", str(report)]) == 0
    assert "scripted" in report.read_text("utf-8")


def test_the_settings_open_whole():
    settings = load_settings(str(STORED / "llmconform.toml"))
    staging, gateway = settings.providers["staging"], settings.providers["gateway"]
    assert (staging.kind, staging.lacks) == ("scripted", {"images"})
    assert (gateway.url, gateway.api_key_env) == ("http://127.0.0.1:8000/v1", "GATEWAY_KEY")
    assert (gateway.model, gateway.embedding_model) == ("big", "small")
    assert (gateway.aliases, gateway.extra_body) == ({"common": "big"}, {"top_k": 5})
    assert (gateway.headers, gateway.query) == ({"x-team": "${TEAM}"}, {"api-version": "1"})
    assert (gateway.connect_timeout, gateway.timeout, gateway.requests_per_minute) == (2, 60, 30)
    assert (gateway.grammar_field, gateway.regex_field) == ("grammar", "regex")
    assert list(settings.waivers) == [
        Waiver("stream.role-once", "Known.", ("chat/*",), ("staging",))
    ]
