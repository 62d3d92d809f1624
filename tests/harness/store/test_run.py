import json

import pytest

from llmconform.harness.results import CaseResult, Finding, Level, Outcome, Timing
from llmconform.harness.store.run import FORMAT, Manifest, Run, TargetInfo
from llmconform.providers import SetupError

RESULT = CaseResult(
    "it",
    "area/case",
    Outcome.FAIL,
    findings=[Finding("a.rule", Level.MUST, "half a pair \ud83d, a break \u2028", "e1", event=3)],
    timings=[Timing("e1", 0.25, 0.1, 7)],
)


@pytest.fixture
def folder(tmp_path):
    run = Run.create(tmp_path / "run", Manifest("check", [TargetInfo("it", "http")]))
    run.add_result(RESULT)
    return run.path


def edit_manifest(folder, **changes):
    file = folder / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_results_come_back_whole(folder):
    assert Run.open(folder).results() == [RESULT]


def test_a_run_is_partial_until_it_is_finished(folder):
    assert Run.open(folder).partial
    Run.open(folder).finish()
    assert not Run.open(folder).partial


def test_a_torn_line_is_expected_only_of_a_partial_run(folder):
    with (folder / "results.jsonl").open("a") as file:
        file.write('{"target": "it", "ca')
    assert Run.open(folder).results() == [RESULT]
    Run.open(folder).finish()
    with pytest.raises(SetupError, match=r"results\.jsonl, line 2"):
        Run.open(folder).results()


def test_a_finished_run_that_lost_its_results_is_damaged(folder):
    Run.open(folder).finish()
    (folder / "results.jsonl").write_text("")
    with pytest.raises(SetupError, match=r"results\.jsonl has 0 of its 1 row"):
        Run.open(folder).results()


def test_an_existing_run_is_never_overwritten(folder):
    with pytest.raises(SetupError, match="never overwritten"):
        Run.create(folder, Manifest("check", []))
    assert Run.open(folder).results() == [RESULT]


def test_runs_started_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({Run.create(None, Manifest("check", [])).path for _ in range(3)}) == 3


def test_a_newer_format_is_refused(folder):
    edit_manifest(folder, format=FORMAT + 1, targets="something else")
    with pytest.raises(SetupError, match="Upgrade llmconform"):
        Run.open(folder)


def test_keys_added_later_are_passed_over(folder):
    edit_manifest(folder, added_later=True)
    assert Run.open(folder).manifest.targets[0].name == "it"


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": "one"}'])
def test_a_damaged_manifest_is_named(folder, text):
    (folder / "run.json").write_text(text)
    with pytest.raises(SetupError, match=r"run\.json is damaged"):
        Run.open(folder)


def test_a_damaged_probe_is_named(folder):
    run = Run.open(folder)
    run.append("exchanges", {"target": "it", "case": "probe", "id": "e1"})
    with pytest.raises(SetupError, match=r"exchanges\.jsonl is damaged"):
        run.probes("it")
