"""Checks a response and its events against the types of the `openai` package."""

from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.chat.types import LATEST_SECOND
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.mismatches import SDK_TYPES, type_mismatches, type_rule
from llmconform.harness.rules.core.registry import Breaches, expected
from llmconform.harness.rules.core.suppressors import JSON_RULES
from llmconform.harness.rules.responses.scopes import reader_of, responses_rule
from llmconform.providers.core.jsonvalues import as_float

schema_rule = partial(type_rule, "responses", SDK_TYPES)

schema_rule(
    "responses.event-address",
    Level.MUST,
    "An event has the `item_id`, `output_index`, `content_index` and `summary_index` of its type.",
    "The stream helpers of both official SDKs raise, and the AI SDK reports an error.",
)
schema_rule(
    "responses.event-fields",
    Level.MUST,
    "An event holds what its type is for: its `item`, `part`, `delta`, `text` or `arguments`.",
    "Clients that join deltas raise, or lose the output.",
)
schema_rule(
    "responses.item-fields",
    Level.MUST,
    "A message has an id, the role `assistant` and a list of parts with their text; reasoning has "
    "an id and a `summary` list; a call's `arguments` or `input` is a string.",
    "The SDKs raise, and Codex silently drops an item that it cannot parse.",
    explains=JSON_RULES,
)
schema_rule(
    "responses.annotations",
    Level.MUST,
    "Every `output_text` part has an `annotations` array.",
    "The Vercel AI SDK rejects the whole reply.",
)
schema_rule(
    "responses.usage-names",
    Level.MUST,
    "`usage` has the integers `input_tokens`, `output_tokens` and `total_tokens`.",
    "Codex cannot parse the last event, and takes the turn for a broken stream.",
    explains=["responses.usage-nonzero", "usage.sum", "usage.present", "responses.usage-details"],
)
schema_rule(
    "responses.usage-details",
    Level.SHOULD,
    "`usage` gives `cached_tokens` and `reasoning_tokens` in its two objects of details.",
    "Code that reads `usage.input_tokens_details.cached_tokens` raises.",
)
schema_rule(
    "responses.echo-keys",
    Level.SHOULD,
    "A response has `tools`, `tool_choice` and `parallel_tool_calls`.",
    "Clients that validate the response reject it.",
)
schema_rule(
    "responses.other-fields",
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
    yield from type_mismatches(reply, "envelope")
    response, place = reader_of(reply).response
    for key in ("id", "model"):
        if response.get(key) == "":
            yield expected(f"{key} to be filled in", "an empty string", place.at(key))
    if (created := as_float(response.get("created_at")) or 0) > LATEST_SECOND:
        got = f"{created:.0f}, which is in milliseconds or finer"
        yield expected("created_at in Unix seconds", got, place.at("created_at"))
