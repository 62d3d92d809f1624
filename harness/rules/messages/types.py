"""The response types of the `anthropic` package, one rule for each group of fields."""

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import scopes
from llmconform.harness.rules.messages.common import messages_rule
from llmconform.harness.rules.mismatches import mistyped
from llmconform.harness.rules.registry import Breaches

TYPES = "The response types of the `anthropic` package."


def _group_rule(group: str, level: Level, statement: str, breaks: str, *explains: str) -> None:
    def check(reply: Reply) -> Breaches:
        return mistyped(reply, group)

    check.__doc__ = statement
    messages_rule(
        f"messages.{group}",
        level,
        evidence=TYPES,
        breaks=breaks,
        on=scopes.successes,
        explains=explains,
    )(check)


_group_rule(
    "type-and-role",
    Level.MUST,
    "A message has the `type` `message` and the `role` `assistant`, and each event has a `type`.",
    "Typed clients reject the reply, and a turn with no role is refused as history.",
)
_group_rule(
    "envelope",
    Level.MUST,
    "A message has a string `id` and a string `model`.",
    "Typed clients reject the reply, and agents that group a turn's blocks by `id` mix turns up.",
)
_group_rule(
    "content",
    Level.MUST,
    "`content` is an array of blocks. A text or thinking block has its string, even as it starts.",
    "The Python SDK raises TypeError as it adds a delta, and the Vercel AI SDK rejects the block.",
    "finish.stop-has-output",
)
_group_rule(
    "call-input",
    Level.MUST,
    "A `tool_use` block has an object as its `input`, even as it starts.",
    "The tool gets a string or nothing, and the block is refused as history.",
    *("tool.strict-arguments", "tool.arguments-json", "tool.arguments-encoded-once"),
    *("tool.arguments-not-empty", "tool.arguments-complete", "tool.loose-arguments"),
)
_group_rule(
    "signature",
    Level.MUST,
    "A signature is a string, and a plain reply's thinking block has one. It may be empty.",
    "The Vercel AI SDK rejects the reply, and Anthropic refuses the block as history.",
)
_group_rule(
    "events",
    Level.MUST,
    "Each event of a block has an integer `index`, and each `delta` has its `type` and its string.",
    "The SDKs' accumulators raise.",
)
_group_rule(
    "stop-reason",
    Level.MUST,
    "`stop_reason` is one of Anthropic's values, and `stop_sequence` is a string or null.",
    "Agent loops cannot tell an answer from a call or a cut.",
    *("finish.calls-have-reason", "finish.reason-has-calls", "finish.length-when-cut"),
)
_group_rule(
    "usage",
    Level.MUST,
    "A message has `usage` with integer `input_tokens` and `output_tokens`, even as it starts. "
    "`message_delta` has `usage.output_tokens`, and a token count has `input_tokens`.",
    "The SDKs' accumulators and the Vercel AI SDK raise.",
    "usage.present",
)
_group_rule(
    "other",
    Level.SHOULD,
    "Every other field that the SDK knows has the SDK's type.",
    "Typed clients reject the reply.",
)
