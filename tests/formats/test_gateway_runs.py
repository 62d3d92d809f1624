"""A run with both sides of a gateway, as first written. Never edit or regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.summary import summarise
from tests.support.commands import llmconform, summary_of

STORED = Path(__file__).parent / "gateway"


def test_it_opens_whole():
    run = Run.open(STORED)
    [target] = summarise(run).targets
    assert [(broken.rule, broken.fields, broken.waived) for broken in target.broken] == [
        ("gateway.sampling-kept", ["temperature"], False),
        ("gateway.tags-kept", ["user"], True),
    ]
    [arrival] = run.exchanges[target.broken[0].example.exchange].upstream
    assert arrival.request.body["temperature"] == 0.3


def test_it_is_judged_again_from_its_exchanges_and_both_sides_are_shown(capsys):
    assert main(["judge", str(STORED), "--json"]) == 1
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    found = {f["rule"]: f.get("waived") for line in lines for f in line["findings"]}
    assert found == {"gateway.sampling-kept": None, "gateway.tags-kept": "Meant."}
    main(["show", str(STORED), "gateway.sampling-kept"])
    client, upstream = capsys.readouterr().out.split("The upstream got\n")
    assert ('"temperature": 1' in client, '"temperature": 0.3' in upstream) == (True, True)


def test_it_is_compared_only_with_a_run_that_also_saw_both_sides(tmp_path, capsys):
    assert main(["compare", str(STORED), str(STORED)]) == 0
    manifest = shutil.copytree(STORED, tmp_path / "blind") / "run.json"
    manifest.write_text(manifest.read_text().replace('"upstream":', '"unknown":'))
    assert main(["compare", str(STORED), str(manifest.parent)]) == 2
    assert "--upstream" in capsys.readouterr().out


@pytest.mark.slow
def test_it_replays_without_the_gateway(tmp_path):
    cases = "--case=upstream/arrives[plain-temperature],upstream/error[plain-rate-limit]"
    llmconform("check", f"--provider=replay:{STORED}", cases, "--out=run", cwd=tmp_path)
    summary = summary_of(tmp_path / "run")
    assert [finding["rule"] for finding in summary["findings"]] == ["gateway.sampling-kept"]
    assert (summary["cases"]["pass"], summary["cases"]["fail"]) == (1, 1)
