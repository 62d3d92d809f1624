"""A run with a puppet, as first written. Never edit or regenerate it."""

import json
from pathlib import Path

from llmconform.cli.main import main
from llmconform.harness.store.run import Run

STORED = Path(__file__).parent / "puppet"


def test_it_is_judged_again_from_its_exchanges_without_the_puppet(capsys):
    assert main(["judge", str(STORED), "--json"]) == 1
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    found = {finding["rule"] for line in lines for finding in line["findings"]}
    assert found == {"puppet.arguments", "puppet.prompt-complete"}


def test_its_findings_show_what_the_model_wrote_and_saw(capsys):
    main(["show", str(STORED), "puppet.arguments"])
    assert '{"value": "    return river\\n"}' in capsys.readouterr().out
    main(["show", str(STORED), "puppet.prompt-complete"])
    seen, rendered = (
        capsys.readouterr().out.split("The model saw\n")[1].split("The template writes\n")
    )
    assert ("Keep the lamp" in seen, "Keep the lamp" in rendered) == (False, True)


def test_its_report_says_that_the_model_was_a_puppet(tmp_path):
    assert main(["report", str(STORED), "--out", str(tmp_path / "report.html")]) == 0
    assert "with a puppet: a tiny model" in (tmp_path / "report.html").read_text()


def test_a_matrix_of_puppets_counts_the_faulty_pairs_and_ranks_no_speeds(tmp_path):
    page, clean = tmp_path / "report.html", STORED.parent / "0.2.0/puppet"
    assert main(["report", f"old={STORED}", f"new={clean}", "--out", str(page)]) == 0
    assert "Faults were found in 1 of 2 pairs" in page.read_text()
    assert all(any(one.timings for one in Run.open(run).results()) for run in (STORED, clean))
    assert "Tokens a second" not in page.read_text()
