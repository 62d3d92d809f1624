"""A reference and a comparison, as the first release with `fidelity` stored them."""

from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.fidelity.assess import compare_replies
from llmconform.harness.fidelity.store import open_reference, read_replies, read_results
from llmconform.harness.store.run import Run

RUNS = Path(__file__).with_name("fidelity")


def test_the_stored_replies_give_the_stored_scores():
    reference, run = open_reference(str(RUNS / "reference")), Run.open(RUNS / "comparison")
    [stored] = read_results(run)
    scores = compare_replies(reference.items, reference.replies, read_replies(run, "other"))
    assert (stored.grade, len(reference.replies.second_pass)) == ("differs", 8)
    assert [s.value for s in scores] == pytest.approx([s.value for s in stored.scores])


@pytest.mark.parametrize(
    ("command", "page"), [("report", "out.html"), ("report", "out.md"), ("site", "out/index.html")]
)
def test_they_are_published(tmp_path, command, page):
    assert (
        main([command, str(RUNS), "--out", str(tmp_path / page.removesuffix("/index.html"))]) == 0
    )
    text = (tmp_path / page).read_text()
    assert "Differs in: short prompts." in text
    assert "Recorded" in text
    assert "Passes" not in text


def test_a_comparison_is_shown_again(capsys):
    assert main(["show", str(RUNS / "comparison")]) == 1
    assert "other (simulated): DIFFERS" in capsys.readouterr().out
