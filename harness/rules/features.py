"""Looks up the features that a finding speaks of, by the id of its rule.

A report may be made without the user's rules loaded. A rule that is not registered, and a user's
that names no feature, get the features of the built-in rules whose ids are most like theirs.
"""

from statistics import mode

from llmconform.harness.rules import BUILT_IN_RULES, RULES, Rule


def feature_of(rule_id: str) -> str | None:
    """Returns the feature that a breach of the rule counts against, if it has one."""
    return mode([rule.feature for rule in _itself_or_similar(rule_id)] or [None])


def ignored_features(rule_id: str) -> list[str]:
    """Returns the features that a breach of the rule shows to have had no effect."""
    named = [rule.shows_ignored for rule in _itself_or_similar(rule_id)] or [()]
    return [feature for feature in named[0] if all(feature in others for others in named)]


def _itself_or_similar(rule_id: str) -> list[Rule]:
    rule = RULES.get(rule_id)
    if rule and (rule.feature or rule.shows_ignored or rule_id in BUILT_IN_RULES):
        return [rule]
    area, first_word = _area_and_first_word(rule_id)
    in_area = [other for other in BUILT_IN_RULES.values() if other.area == area]
    return [
        other for other in in_area if _area_and_first_word(other.id)[1] == first_word
    ] or in_area


def _area_and_first_word(rule_id: str) -> tuple[str, str]:
    area, _, name = rule_id.partition(".")
    return area, name.partition("-")[0]
