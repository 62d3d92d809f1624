from graphlib import TopologicalSorter

from llmconform.harness.rules import RULES
from tests.harness.rules.faulty import FAULTY
from tests.providers.scripted.test_matrix import MATRIX


def test_every_rule_has_a_test_that_makes_it_fire():
    """Rules that take several requests are fired by the scripted provider's fault matrix."""
    by_the_plugin = {"case.assertion", "case.required-feature"}  # see tests/suites
    by_the_matrix = {row.rule for row in MATRIX}
    assert {rule.id for rule in RULES.values() if rule.check} == set(FAULTY)
    assert {rule.id for rule in RULES.values() if not rule.check} <= by_the_matrix | by_the_plugin


def test_every_rule_explains_itself():
    for rule in RULES.values():
        assert all(text.endswith(".") for text in (rule.statement, rule.evidence, rule.breaks))


def test_rules_step_back_only_for_rules_that_exist_and_never_in_a_circle():
    better_causes = {rule.id: rule.unless for rule in RULES.values()}
    assert set(TopologicalSorter(better_causes).static_order()) == set(RULES)
