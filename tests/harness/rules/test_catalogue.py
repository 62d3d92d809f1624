from graphlib import TopologicalSorter

import pytest

from llmconform.harness.rules import RULES
from tests.harness.rules.faulty import FAULTY
from tests.providers.scripted.matrix import MATRIX
from tests.support.commands import llmconform, summary_of

OWN_CASES = """
import pytest

async def test_stormy(client):
    assert "storm" in (await client.chat("How is the sea?")).text

@pytest.mark.feature("sampling")
async def test_too_hot(client):
    await client.chat("How is the sea?", temperature=9)
"""
# No fault of a server breaks these, so the fault matrix cannot.
NOT_THE_SERVERS = {"model.follows-prompt", "case.required-feature", "case.assertion"}


def test_every_rule_has_a_test_that_makes_it_fire():
    """Rules that take several requests are fired by the scripted provider's fault matrix."""
    by_the_matrix = {row.rule for row in MATRIX} | {"error.wrong-key"}  # which has a test beside it
    assert {rule.id for rule in RULES.values() if rule.check} == set(FAULTY)
    assert {rule.id for rule in RULES.values() if not rule.check} <= by_the_matrix | NOT_THE_SERVERS


@pytest.mark.slow
def test_the_rules_about_models_and_cases_fire(tmp_path):
    (tmp_path / "test_own.py").write_text(OWN_CASES)
    options = ("--provider=scripted:weak-model", "--require=sampling", "--case=own/*,chat/*")
    llmconform("check", "test_own.py", "--out=run", *options, cwd=tmp_path)
    findings = summary_of(tmp_path / "run")["findings"]
    assert {finding["rule"] for finding in findings} == NOT_THE_SERVERS


def test_every_rule_explains_itself():
    for rule in RULES.values():
        assert all((rule.statement, rule.evidence, rule.breaks)), rule.id


def test_rules_step_back_only_for_rules_that_exist_and_never_in_a_circle():
    better_causes = {rule.id: [cause.rule for cause in rule.unless] for rule in RULES.values()}
    assert set(TopologicalSorter(better_causes).static_order()) == set(RULES)
