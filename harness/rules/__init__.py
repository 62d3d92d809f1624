"""The rules. Importing a module of them registers them."""

from importlib import import_module

from llmconform.harness.results import Place
from llmconform.harness.rules.judging import RuleCrashError, judge
from llmconform.harness.rules.registry import RULES, Breach, Rule, declare, rule

__all__ = ["RULES", "Breach", "Place", "Rule", "RuleCrashError", "declare", "judge", "rule"]

# From the wire inwards, which is the order in which findings and the reference list them.
for _module in (
    *("transport.http", "transport.sse", "chat.sse", "chat.types", "chat.stream", "chat.finish"),
    *("output.finish", "chat.choices", "output.limits", "output.text", "output.usage"),
    *("chat.usage", "output.structured", "output.tool", "chat.calls", "output.tool_choice"),
    *("chat.tool_stream", "output.deltas", "output.logprobs", "embeddings", "models"),
    *("transport.error", "openai_errors", "responses.stream", "responses.items", "responses.types"),
    *("responses.response", "responses.declared", "messages.stream", "messages.blocks"),
    *("messages.types", "messages.message", "messages.usage", "messages.errors", "declared"),
    "values",
    *("gateway.requests", "gateway.replies", "gateway.failures"),
):
    import_module(f"{__name__}.{_module}")
