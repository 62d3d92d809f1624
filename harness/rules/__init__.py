"""Registers the built-in rules, and exports what users need to judge replies and add rules."""

from importlib import import_module

from llmconform.harness.results import Place
from llmconform.harness.rules.core.registry import RULES, Breach, Rule, declare, rule
from llmconform.harness.rules.judging import RuleCrashError, judge

__all__ = ["RULES", "Breach", "Place", "Rule", "RuleCrashError", "declare", "judge", "rule"]

# Every module that registers rules, from the wire format to the meaning. Findings and the
# reference list the rules in this order.
RULE_MODULES = (
    "transport.http",
    "transport.sse",
    "chat.types",
    "chat.stream",
    "output.finish",
    "chat.choices",
    "output.text",
    "output.usage",
    "output.structured",
    "output.tool",
    "chat.calls",
    "output.tool_choice",
    "chat.tool_stream",
    "output.deltas",
    "output.logprobs",
    "output.several_calls",
    "chat.lists",
    "transport.errors",
    "responses.stream",
    "responses.response",
    "responses.extensions",
    "messages.stream",
    "messages.message",
    "declared.prompts",
    "declared.parameters",
    "declared.calls",
    "declared.state",
    "declared.values",
    "declared.refusals",
    "declared.cases",
    "gateway.requests",
    "gateway.replies",
    "gateway.opaque",
    "puppet.replies",
    "puppet.prompts",
)

for _module in RULE_MODULES:
    import_module(f"{__name__}.{_module}")
