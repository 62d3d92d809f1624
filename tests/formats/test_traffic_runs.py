"""A benchmark of conversations as it was first written. Never edit or regenerate it."""

from pathlib import Path

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import read_stages

STORED = Path(__file__).parent / "conversations"


def test_it_opens_whole_and_the_commands_take_it(tmp_path):
    stage = read_stages(Run.open(STORED))["metronome"]["turns-c2"]
    assert [(turn["turn"], turn["requests"]) for turn in stage.row["turns"]] == [(1, 3), (2, 3)]
    assert (sorted(stage.values("turn")), len(stage.row["slices"]) > 1) == (
        [1, 1, 1, 2, 2, 2],
        True,
    )
    assert main(["compare", str(STORED), str(STORED)]) == 0
    assert main(["report", str(STORED), "--public", "--out", str(tmp_path / "r.html")]) == 0
    assert "By turn" in (tmp_path / "r.html").read_text("utf-8")
