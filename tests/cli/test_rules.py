import json

from llmconform.cli.main import main
from llmconform.harness.rules import RULES


def printed(capsys, *arguments):
    assert main(["rules", *arguments]) == 0
    return capsys.readouterr().out


def test_every_rule_is_listed(capsys):
    assert {line.split()[0] for line in printed(capsys).splitlines() if line} == set(RULES)


def test_a_rule_is_explained(capsys):
    text = " ".join(printed(capsys, "stream.role-once").split())
    rule = RULES["stream.role-once"]
    assert all(part in text for part in ("(MUST)", rule.statement, rule.breaks, rule.evidence))


def test_an_area_selects_its_rules(capsys):
    lines = printed(capsys, "models", "--json").splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["models.unique", "models.retrieve"]


def test_a_mistyped_id_gets_a_suggestion(capsys):
    assert main(["rules", "stream.role-one"]) == 2
    assert "Did you mean 'stream.role-once'?" in capsys.readouterr().err


def test_the_reference_has_a_row_for_every_rule(capsys):
    rows = [line for line in printed(capsys, "--markdown").splitlines() if line.startswith("| `")]
    assert sorted(row.split("`")[1] for row in rows) == sorted(RULES)
