"""The rules. Importing a module of them registers them."""

from importlib import import_module

from llmconform.harness.choices import Place
from llmconform.harness.rules.judging import RuleCrashError, judge
from llmconform.harness.rules.registry import RULES, Breach, Rule, declare, rule

__all__ = ["RULES", "Breach", "Place", "Rule", "RuleCrashError", "declare", "judge", "rule"]

# From the wire inwards, which is the order in which findings and the reference list them.
for _module in (
    *("http", "sse", "schema", "stream", "finish", "choice", "text", "usage", "structured"),
    *("tool", "tool_choice", "tool_stream", "logprobs", "embeddings", "models", "error"),
    *("live", "case"),
):
    import_module(f"{__name__}.{_module}")
