"""A recording outlives the release whose cases made it."""

import shutil
from pathlib import Path

import pytest

from llmconform.harness.store.run import Run
from tests.support.commands import llmconform

STORED = Path(__file__).with_name("1") / "check"
CASES = "chat/basic[plain],chat/multi-turn[plain],chat/consecutive-user-turns[plain]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recorded", "outcome"), [(CASES, "inconclusive"), ("chat/basic", "error")]
)
def test_a_request_that_it_lacks_is_an_error_only_under_other_options(tmp_path, recorded, outcome):
    run = Run.open(shutil.copytree(STORED, tmp_path / "old"))
    run.manifest.settings["case"] = [recorded]
    run.save_manifest()
    llmconform("check", "--provider=replay:old", f"--case={CASES}", "--out=new", cwd=tmp_path)
    outcomes = [result.outcome for result in Run.open(tmp_path / "new").results()]
    assert outcomes == ["pass", outcome, outcome]
