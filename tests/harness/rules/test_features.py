import pytest

from llmconform.harness.rules import RULES, declare
from llmconform.harness.rules.core.registry import ERRORS, STREAMING, USAGE
from llmconform.harness.rules.features import feature_of, ignored_features
from llmconform.providers.config.fields import Feature


def features(rule_id):
    return feature_of(rule_id), ignored_features(rule_id)


def test_built_in_rules_name_only_features_that_exist():
    for rule in RULES.values():
        assert rule.feature in (None, STREAMING, USAGE, ERRORS, *Feature), rule.id
        assert set(rule.shows_ignored) <= set(Feature), rule.id


def test_a_built_in_rule_has_exactly_the_features_that_it_names():
    for rule in RULES.values():
        assert features(rule.id) == (rule.feature, list(rule.shows_ignored))


@pytest.mark.usefixtures("forget_new_rules")
def test_a_users_rule_may_name_its_features():
    declare("stream.house", "must", "It holds.", feature="tools", shows_ignored=["tool-choice"])
    assert features("stream.house") == ("tools", ["tool-choice"])


@pytest.mark.usefixtures("forget_new_rules")
@pytest.mark.parametrize(
    ("rule_id", "wanted"),
    [
        ("house.short", (None, [])),
        ("finish.house", (None, [])),
        ("finish.calls-house", ("tools", [])),
        ("sse.house", ("streaming", [])),
        ("usage.house", ("usage", [])),
        ("tool.house", ("tools", [])),
        ("tool.choice-house", ("tools", ["tool-choice"])),
        ("seed.house", (None, ["seed"])),
    ],
)
def test_a_rule_that_names_none_has_those_of_similar_rules_registered_or_not(rule_id, wanted):
    assert features(rule_id) == wanted
    declare(rule_id, "must", "It holds.")
    assert features(rule_id) == wanted
