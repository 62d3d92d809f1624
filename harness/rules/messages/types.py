"""Checks a reply against the response types of the `anthropic` package."""

from functools import partial

from llmconform.harness.results import Level
from llmconform.harness.rules.core.mismatches import type_rule
from llmconform.harness.rules.core.suppressors import ARGUMENT_RULES

TYPES = "The response types of the `anthropic` package."

schema_rule = partial(type_rule, "messages", TYPES)

schema_rule(
    "messages.type-and-role",
    Level.MUST,
    "A message has the `type` `message` and the `role` `assistant`, and each event has a `type`.",
    "Typed clients reject the reply, and a turn with no role is refused as history.",
)
schema_rule(
    "messages.envelope",
    Level.MUST,
    "A message has a string `id` and a string `model`.",
    "Typed clients reject the reply, and agents that group a turn's blocks by `id` mix turns up.",
)
schema_rule(
    "messages.content",
    Level.MUST,
    "`content` is an array of blocks. A text or thinking block has its string, even as it starts.",
    "The Python SDK raises TypeError as it adds a delta, and the Vercel AI SDK rejects the block.",
    explains=["finish.stop-has-output"],
)
schema_rule(
    "messages.call-input",
    Level.MUST,
    "A `tool_use` block has an object as its `input`, even as it starts.",
    "The tool gets a string or nothing, and the block is refused as history.",
    explains=[*ARGUMENT_RULES, "tool.arguments-encoded-once", "tool.loose-arguments"],
)
schema_rule(
    "messages.signature",
    Level.MUST,
    "A signature is a string, and a plain reply's thinking block has one. It may be empty.",
    "The Vercel AI SDK rejects the reply, and Anthropic refuses the block as history.",
)
schema_rule(
    "messages.events",
    Level.MUST,
    "Each event of a block has an integer `index`, and each `delta` has its `type` and its string.",
    "The SDKs' accumulators raise.",
)
schema_rule(
    "messages.stop-reason",
    Level.MUST,
    "`stop_reason` is one of Anthropic's values, and `stop_sequence` is a string or null.",
    "Agent loops cannot tell an answer from a call or a cut.",
    explains=["finish.calls-have-reason", "finish.reason-has-calls", "finish.length-when-cut"],
)
schema_rule(
    "messages.usage",
    Level.MUST,
    "A message has `usage` with integer `input_tokens` and `output_tokens`, even as it starts. "
    "`message_delta` has `usage.output_tokens`, and a token count has `input_tokens`.",
    "The SDKs' accumulators and the Vercel AI SDK raise.",
    explains=["usage.present"],
)
schema_rule(
    "messages.other",
    Level.SHOULD,
    "Every other field that the SDK knows has the SDK's type.",
    "Typed clients reject the reply.",
)
