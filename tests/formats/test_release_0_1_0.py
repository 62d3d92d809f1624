"""A run of each kind, as release 0.1.0 wrote it. Never edit or regenerate these."""

import json
import shutil
from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.config.settings import load_settings
from llmconform.harness.recovery import open_run
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import read_stages
from llmconform.harness.verdict.summary import summarise
from tests.support.commands import llmconform

STORED = Path(__file__).with_name("0.1.0")
FINISHED = sorted(file.parent.name for file in STORED.glob("*/summary.json"))
# The addresses in `problems` are now among a stage's `details`, and `shown` is never null.
# The `explanation` of a fidelity run now begins with its conclusion.
REWORDED = ("problems", "shown", "explanation")


def holds(now, then):
    """Returns whether `now` has all that `then` has, whatever keys it has gained."""
    if isinstance(then, dict):
        return all(key in REWORDED or holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_there_is_a_run_of_every_command():
    runs = [Run.open(file.parent) for file in STORED.glob("*/run.json")]
    assert {run.manifest.command for run in runs} == {"check", "bench", "fidelity", "serve"}
    assert {run.release for run in runs} == {"0.1.0"}


@pytest.mark.parametrize("name", FINISHED)
def test_a_run_gives_the_summary_that_it_gave_then(name, capsys):
    main(["show", str(STORED / name), "--json"])
    then = json.loads((STORED / name / "summary.json").read_text())
    assert holds(json.loads(capsys.readouterr().out), then)


@pytest.mark.parametrize(
    "table", sorted(STORED.glob("*/*.jsonl")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_no_row_loses_anything(table):
    rows = list(Run.open(table.parent).rows(table.stem))
    assert holds(rows, [json.loads(line) for line in table.read_text().splitlines()])


def test_an_abandoned_stage_keeps_its_cause_apart_from_its_problem():
    [[stage]] = (own.values() for own in read_stages(Run.open(STORED / "abandoned-bench")).values())
    assert stage.row["problems"][0] == "The stage was abandoned."
    assert "the connection to 127.0.0.1:18011 was refused" in stage.row["details"][0]


def test_a_killed_benchmark_is_summed_up_by_every_command(capsys):
    folder = STORED / "killed-bench"
    samples = len((folder / "samples.jsonl").read_text().splitlines())
    assert main(["show", str(folder), "--json"]) == 2
    [stage] = json.loads(capsys.readouterr().out)["targets"][0]["stages"]
    assert stage["requests"] == samples > 0
    assert main(["compare", str(folder), str(folder)]) == 2
    assert "Stage c1: it is invalid" in capsys.readouterr().out


def test_a_killed_serve_counts_all_the_traffic_that_it_stored(capsys):
    folder = STORED / "killed-serve"
    assert summarise(Run.open(folder)).targets[0].traffic == 2
    [target] = summarise(open_run(folder)).targets
    assert (target.traffic, [(one.rule, one.count) for one in target.broken]) == (
        8,
        [("stream.role-once", 8)],
    )
    assert main(["show", str(folder)]) == 1
    assert "8 requests judged" in capsys.readouterr().out


def test_the_settings_open_whole():
    settings = load_settings(STORED / "llmconform.toml")
    staging, [waiver] = settings.providers["staging"], settings.waivers
    assert (staging.kind, staging.hosted, staging.thinking_tokens) == ("scripted", True, 0)
    assert (waiver.rule, waiver.providers) == ("stream.role-once", ("staging",))


@pytest.mark.slow
def test_its_check_is_still_a_baseline_and_a_recording(tmp_path):
    shutil.copy(STORED / "llmconform.toml", tmp_path)
    options = ("--case", "chat/basic", "--case", "tools/named-choice[plain]", "--require", "tools")
    options += ("--baseline", STORED / "check", "--api", "chat,responses,messages")
    for provider in ("staging", f"replay:{STORED / 'check'}"):
        done = llmconform("check", "--provider", provider, *options, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "The llmconform release changed from 0.1.0" in done.stdout
