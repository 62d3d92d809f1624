"""A run of each kind, as each release wrote it. Never edit or regenerate these."""

import json
import shutil
import tomllib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.config.settings import load_settings
from llmconform.harness.recovery import open_run
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import read_stages
from llmconform.harness.verdict.summary import summarise
from tests.support.commands import llmconform

FORMATS = Path(__file__).parent
RELEASES = sorted(FORMATS.glob("*.*.*/"))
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


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored(pattern):
    """Returns the files of every release's runs that match this, as parameters of a test."""
    files = (file for release in RELEASES for file in sorted(release.glob(f"*/{pattern}")))
    return [pytest.param(file, id=str(file.relative_to(FORMATS))) for file in files]


def test_there_is_a_run_of_every_command(release):
    runs = [Run.open(file.parent) for file in release.glob("*/run.json")]
    assert {run.manifest.command for run in runs} == {"check", "bench", "fidelity", "serve"}
    assert {run.release for run in runs} == {release.name}


@pytest.mark.parametrize("summary", stored("summary.json"))
def test_a_run_gives_the_summary_that_it_gave_then(summary, capsys):
    main(["show", str(summary.parent), "--json"])
    then = json.loads(summary.read_text())
    assert holds(json.loads(capsys.readouterr().out), then)


@pytest.mark.parametrize("table", stored("*.jsonl"))
def test_no_row_loses_anything(table):
    rows = list(Run.open(table.parent).rows(table.stem))
    assert holds(rows, [json.loads(line) for line in table.read_text().splitlines()])


def test_an_abandoned_stage_keeps_its_cause_apart_from_its_problem():
    run = Run.open(FORMATS / "0.1.0/abandoned-bench")
    [[stage]] = (own.values() for own in read_stages(run).values())
    assert stage.row["problems"][0] == "The stage was abandoned."
    assert "the connection to 127.0.0.1:18011 was refused" in stage.row["details"][0]


def test_a_killed_benchmark_is_summed_up_by_every_command(release, capsys):
    folder = release / "killed-bench"
    samples = len((folder / "samples.jsonl").read_text().splitlines())
    assert main(["show", str(folder), "--json"]) == 2
    [stage] = json.loads(capsys.readouterr().out)["targets"][0]["stages"]
    assert stage["requests"] == samples > 0
    assert main(["compare", str(folder), str(folder)]) == 2
    assert f"Stage {stage['stage']}: it is invalid" in capsys.readouterr().out


def test_one_killed_serve_had_not_yet_counted_all_that_it_stored():
    assert summarise(Run.open(FORMATS / "0.1.0/killed-serve")).targets[0].traffic < 8


def test_a_killed_serve_counts_all_the_traffic_that_it_stored(release, capsys):
    folder = release / "killed-serve"
    [target] = summarise(open_run(folder)).targets
    assert (target.traffic, [(one.rule, one.count) for one in target.broken]) == (
        8,
        [("stream.role-once", 8)],
    )
    assert main(["show", str(folder)]) == 1
    assert "8 requests judged" in capsys.readouterr().out


def test_the_settings_open_whole(release):
    settings = load_settings(release / "llmconform.toml")
    staging, [waiver] = settings.providers["staging"], settings.waivers
    assert (staging.kind, staging.hosted, staging.thinking_tokens) == ("scripted", True, 0)
    [written] = tomllib.loads((release / "llmconform.toml").read_text())["waivers"]
    assert holds(asdict(waiver), written)


@pytest.mark.slow
def test_its_check_is_still_a_baseline_and_a_recording(release, tmp_path):
    shutil.copy(release / "llmconform.toml", tmp_path)
    options = ("--case", "chat/basic", "--case", "tools/named-choice[plain]", "--require", "tools")
    options += ("--baseline", release / "check", "--api", "chat,responses,messages")
    for provider in ("staging", f"replay:{release / 'check'}"):
        done = llmconform("check", "--provider", provider, *options, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        is_older = release.name != version("llmconform")
        assert (f"The llmconform release changed from {release.name}" in done.stdout) == is_older
