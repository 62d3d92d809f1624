"""The types of the `openai` package for a response and its events, a rule for each group."""

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import scopes
from llmconform.harness.rules.chat.types import LATEST_SECOND
from llmconform.harness.rules.mismatches import SDK_TYPES, mistyped
from llmconform.harness.rules.registry import Breaches, expected
from llmconform.harness.rules.responses.common import JSON_RULES, reading, responses_rule
from llmconform.providers.core.jsonvalues import as_float


def _group_rule(
    name: str, group: str, level: Level, statement: str, breaks: str, *explains: str
) -> None:
    def check(reply: Reply) -> Breaches:
        return mistyped(reply, group)

    check.__doc__ = statement
    responses_rule(
        f"responses.{name}",
        level,
        evidence=SDK_TYPES,
        breaks=breaks,
        on=scopes.successes,
        explains=explains,
    )(check)


_group_rule(
    "event-address",
    "address",
    Level.MUST,
    "An event has the `item_id`, `output_index`, `content_index` and `summary_index` of its type.",
    "The stream helpers of both official SDKs raise, and the AI SDK reports an error.",
)
_group_rule(
    "event-fields",
    "event",
    Level.MUST,
    "An event holds what its type is for: its `item`, `part`, `delta`, `text` or `arguments`.",
    "Clients that join deltas raise, or lose the output.",
)
_group_rule(
    "item-fields",
    "item",
    Level.MUST,
    "A message has an id, the role `assistant` and a list of parts with their text; reasoning has "
    "an id and a `summary` list; a call's `arguments` or `input` is a string.",
    "The SDKs raise, and Codex silently drops an item that it cannot parse.",
    *JSON_RULES,
)
_group_rule(
    "annotations",
    "annotations",
    Level.MUST,
    "Every `output_text` part has an `annotations` array.",
    "The Vercel AI SDK rejects the whole reply.",
)
_group_rule(
    "usage-names",
    "usage",
    Level.MUST,
    "`usage` has the integers `input_tokens`, `output_tokens` and `total_tokens`.",
    "Codex cannot parse the last event, and takes the turn for a broken stream.",
    *("responses.usage-nonzero", "usage.sum", "usage.present", "responses.usage-details"),
)
_group_rule(
    "usage-details",
    "usage-details",
    Level.SHOULD,
    "`usage` gives `cached_tokens` and `reasoning_tokens` in its two objects of details.",
    "Code that reads `usage.input_tokens_details.cached_tokens` raises.",
)
_group_rule(
    "echo-keys",
    "echo",
    Level.SHOULD,
    "A response has `tools`, `tool_choice` and `parallel_tool_calls`.",
    "Clients that validate the response reject it.",
)
_group_rule(
    "other-fields",
    "other",
    Level.SHOULD,
    "Every other field that OpenAI defines has its type. Unknown fields, events and items are "
    "always legal.",
    "Typed clients reject the reply.",
)


@responses_rule(
    "responses.envelope",
    Level.MUST,
    evidence=SDK_TYPES,
    breaks="The TypeScript SDK raises on a response without `output`; typed clients reject it.",
    on=scopes.successes,
)
def envelope(reply: Reply) -> Breaches:
    """A response has `object: response`, an `id`, a `model`, `created_at` in seconds, a known
    `status` and an `output` array, from the first event on. An event has a `type`."""
    yield from mistyped(reply, "envelope")
    response, place = reading(reply).response
    for key in ("id", "model"):
        if response.get(key) == "":
            yield expected(f"{key} to be filled in", "an empty string", place.at(key))
    if (created := as_float(response.get("created_at")) or 0) > LATEST_SECOND:
        came = f"{created:.0f}, which is in milliseconds or finer"
        yield expected("created_at in Unix seconds", came, place.at("created_at"))
