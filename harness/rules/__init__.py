"""The rules. Importing a module of them registers them."""

from llmconform.harness.choices import Place
from llmconform.harness.rules import live  # noqa: F401
from llmconform.harness.rules.judging import RuleCrashError, judge
from llmconform.harness.rules.registry import RULES, Breach, Rule, declare, rule

__all__ = ["RULES", "Breach", "Place", "Rule", "RuleCrashError", "declare", "judge", "rule"]
