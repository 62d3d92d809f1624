"""`check --client`, as its user meets it."""

import json
import sys

import pytest

from llmconform.harness.config.client_profiles import client_names
from llmconform.harness.store.run import Run
from tests.support.commands import REPOSITORY, llmconform, run

pytestmark = pytest.mark.slow


def verdicts(folder):
    targets = json.loads((folder / "summary.json").read_text())["targets"]
    return {(t["name"], c["name"]): c["verdict"] for t in targets for c in t["clients"]}


def test_every_client_works_with_a_sound_server_in_each_of_its_apis(tmp_path):
    options = ("--provider=scripted", "--client=all", "--api=all", "--out=run")
    done = llmconform("check", *options, cwd=tmp_path)
    found = verdicts(tmp_path / "run")
    assert (done.returncode, set(found.values())) == (0, {"works"})
    assert {client for _, client in found} == set(client_names())


def test_a_should_rule_that_breaks_a_client_fails_the_run_and_is_named_everywhere(tmp_path):
    providers = ("--provider=good=scripted", "--provider=bad=scripted:tools-input-dropped")
    options = ("--client=claude-code", "--out=run", "--markdown=summary.md")
    done = llmconform("check", *providers, *options, cwd=tmp_path)
    assert done.returncode == 1
    assert verdicts(tmp_path / "run") == {
        ("good+messages", "claude-code"): "works",
        ("bad+messages", "claude-code"): "breaks",
    }
    files = [(tmp_path / name).read_text() for name in ("summary.md", "run/report.html")]
    assert all("run without its arguments" in text for text in [done.stdout, *files])


def test_a_clients_cases_run_only_when_asked_for(tmp_path):
    cases = ("suites/clients", "suites/test_models.py")
    options = ("--provider=scripted", f"--out={tmp_path / 'run'}")
    run(sys.executable, "-m", "pytest", *cases, *options, cwd=REPOSITORY)
    areas = {result.case.partition("/")[0] for result in Run.open(tmp_path / "run").results()}
    assert areas == {"models"}


def test_an_api_that_the_client_does_not_speak_is_a_mistake(tmp_path):
    options = ("--provider=scripted", "--client=claude-code", "--api=chat")
    done = llmconform("check", *options, cwd=tmp_path)
    assert done.returncode == 2
    assert "--client claude-code needs --api messages" in done.stderr
