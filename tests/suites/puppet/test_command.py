"""`llmconform check --puppet` as its user runs it, with its report and its gate."""

import json

import pytest

from tests.support.commands import llmconform, summary_of
from tests.support.loopback import scripted, served
from tests.support.puppet_engine import PuppetEngine

pytestmark = pytest.mark.slow

VALUES = ("--case", "puppet/value[*-white-space-code],puppet/value[*-lookalikes-nothing]")


def check(folder, out, *options, habits=()):
    with served(PuppetEngine(folder, *habits)) as url:
        target = ("--provider", f"engine={url}#puppet", "--puppet", folder)
        return llmconform("check", *target, "--out", out, *options)


def test_a_faithful_engine_passes_with_nothing_undecided(puppet_folder, tmp_path):
    areas = ("--area", "puppet,puppet-prompt,agent,reasoning", "--case", "tools/auto*")
    done = check(puppet_folder, tmp_path, *areas)
    summary = summary_of(tmp_path)
    assert (done.returncode, summary["cases"]["inconclusive"]) == (0, 0), done.stdout
    assert [one for one in summary["findings"] if one["level"] != "info"] == []
    assert summary["cases"]["pass"] > 250


def test_a_finding_shows_what_was_written_beside_what_arrived(puppet_folder, tmp_path):
    done = check(puppet_folder, tmp_path, *VALUES, habits=["trims", "null-strings"])
    assert done.returncode == 1
    assert "puppet.arguments (string became null)" in done.stdout
    assert "puppet.arguments (white space at the start)" in done.stdout
    assert 'the model wrote "    return river\\n"' in done.stdout
    assert f"--puppet {puppet_folder}" in done.stdout
    shown = llmconform("show", tmp_path, "puppet.arguments").stdout
    assert "The model wrote, as the server's log probabilities confirm" in shown
    assert '{"value": "    return river\\n"}' in shown
    assert 'call: save({"value": "return river"})' in shown
    judged = llmconform("judge", tmp_path)
    assert (judged.returncode, "puppet.arguments" in judged.stdout) == (1, True)


def test_the_gate_passes_a_known_fault_and_fails_a_second_under_the_same_rule(
    puppet_folder, tmp_path
):
    check(puppet_folder, tmp_path / "old", *VALUES, habits=["trims"])
    settings = tmp_path / "waivers.toml"
    settings.touch()
    assert llmconform("waive", tmp_path / "old", "--settings", settings).returncode == 0
    gate = (*VALUES, "--baseline", tmp_path / "old", "--settings", settings)
    assert check(puppet_folder, tmp_path / "same", *gate, habits=["trims"]).returncode == 0
    worse = check(puppet_folder, tmp_path / "worse", *gate, habits=["trims", "null-strings"])
    assert (worse.returncode, "string became null" in worse.stdout) == (1, True)


def test_a_run_replays(puppet_folder, tmp_path):
    check(puppet_folder, tmp_path / "live", *VALUES, habits=["trims"])
    replay = ("--provider", f"replay:{tmp_path / 'live'}", "--puppet", puppet_folder)
    llmconform("check", *replay, *VALUES, "--out", tmp_path / "again")
    assert summary_of(tmp_path / "again")["cases"] == summary_of(tmp_path / "live")["cases"]


def test_runs_under_one_label_merge_into_a_matrix(puppet_folder, tmp_path):
    check(puppet_folder, tmp_path / "a", *VALUES)
    check(puppet_folder, tmp_path / "b", *VALUES, habits=["trims", "null-strings"])
    manifest = json.loads((tmp_path / "b" / "run.json").read_text())
    manifest["targets"][0]["deployment"]["puppet"] = "other"
    (tmp_path / "b" / "run.json").write_text(json.dumps(manifest))
    for more in ([], ["--public"]):
        llmconform("report", "a", "b", "--out", "both.md", *more, cwd=tmp_path)
        lines = (tmp_path / "both.md").read_text().splitlines()
        [other] = (line for line in lines if line.startswith("| `other` | ❌ **2 faults**<br>"))
        assert other.endswith("<br>Only some cases ran. |")
        assert "| `thinker` | ✅ **No fault**<br>Only some cases ran. |" in lines


def test_a_matrix_says_that_only_a_clients_cases_ran(puppet_folder, tmp_path):
    check(puppet_folder, tmp_path / "a", "--client=ai-sdk", "--api=chat")
    llmconform("report", "one=a", f"two={tmp_path / 'a'}", "--out", "both.md", cwd=tmp_path)
    assert "Only some cases ran." in (tmp_path / "both.md").read_text()


def test_a_server_with_another_model_is_refused_before_any_case(puppet_folder, tmp_path):
    with served(scripted()) as url:
        done = llmconform("check", "--provider", url, "--puppet", puppet_folder, cwd=tmp_path)
    assert (done.returncode, "does not serve the puppet" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--area", "puppet"], "The cases puppet/* need --puppet DIR."),
        (["--scripts", "a.jsonl"], "--scripts are played by a puppet."),
        (["--puppet", "nowhere"], "There is no puppet at nowhere."),
    ],
)
def test_a_mistake_takes_one_line(tmp_path, options, message):
    done = llmconform("check", "--provider", "scripted", *options, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_puppets_waivers_are_not_stale_in_a_run_without_one(tmp_path):
    waiver = (
        '[[waivers]]\nrule = "puppet.calls"\nreason = "Known."\nseen_in = ["tools/auto[plain]"]\n'
    )
    (tmp_path / "llmconform.toml").write_text(waiver)
    done = llmconform("check", "--provider", "scripted", "--case", "tools/auto", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
