"""Checks a reply against the response types of the `openai` package."""

from collections.abc import Iterator
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices, is_notice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import SDK_TYPES, type_mismatches, type_rule
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict, as_int

EARLIEST_SECOND = 10**9  # Unix time, in the year 2001
LATEST_SECOND = 10**11  # and in 5138
UNREAD_KEYS = ("created", "owned_by")  # of a model

schema_rule = partial(type_rule, evidence=SDK_TYPES)
field_rule = partial(rule, on=scopes.successes)

schema_rule(
    "schema.object",
    Level.MUST,
    "`object` names the right kind: `chat.completion`, `chat.completion.chunk`, "
    "`text_completion`, `list` or `model`.",
    "The SDK's stream helper skips the chunk, and typed clients reject the reply.",
    title="A reply names the wrong kind of `object`",
)
schema_rule(
    "schema.choices",
    Level.MUST,
    "`choices` is an array of objects, each with an integer `index` and its `message` or `delta`.",
    "The SDK raises TypeError or AttributeError.",
    title="A reply's `choices` is missing or malformed",
)
schema_rule(
    "schema.content",
    Level.MUST,
    "`content` is a string or null, never a list of parts; a legacy `text` is a string.",
    "Callers that join or print the text raise TypeError.",
    title="A message's content is not a string",
)
schema_rule(
    "schema.role",
    Level.MUST,
    "A message's `role` is `assistant`.",
    "The message is refused when it is sent back as history.",
    title="A reply's role is not `assistant`",
)
schema_rule(
    "schema.finish-reason",
    Level.MUST,
    "`finish_reason` is `stop`, `length`, `tool_calls`, `content_filter` or `function_call`. "
    "In a stream it is null until then, never an empty string.",
    "Typed clients reject the reply; others misread whether and why it ended.",
    title="A reply has an unknown `finish_reason`",
)
schema_rule(
    "schema.calls",
    Level.MUST,
    "`tool_calls` is an array of objects, each holding its `function` or `custom` object.",
    "Callers raise when they read `call.function.name`.",
    title="A reply's `tool_calls` is malformed",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
)
schema_rule(
    "schema.logprobs",
    Level.MUST,
    "Each entry of `logprobs` has a `token`, a numeric `logprob` and a `top_logprobs` array.",
    "The AI SDK's OpenAI provider rejects the reply; other callers raise as they read an entry.",
    title="Log probabilities are malformed",
)
schema_rule(
    "schema.entries",
    Level.MUST,
    "Each model has `id`, `object`, `created` and `owned_by`; each embedding has `object`, "
    "`index` and `embedding`. A model's `created` and `owned_by` are SHOULDs.",
    "Callers cannot name the model, or read the embedding.",
    title="A listed model or an embedding lacks a field",
    survived=lambda reply: all(one.field.endswith(UNREAD_KEYS) for one in reply.mismatches),
)
schema_rule(
    "schema.service-tier",
    Level.SHOULD,
    "`service_tier`, if set, is one of OpenAI's values.",
    "Clients that validate the enumeration reject the reply.",
    title="A reply has an unknown `service_tier`",
    harm=Harm.RECORDS,
)
schema_rule(
    "schema.other",
    Level.SHOULD,
    "Every other field that OpenAI defines has its type. Unknown fields are always legal.",
    "Typed clients reject the reply.",
    title="A field of a reply has the wrong type",
)


@field_rule(
    "schema.usage",
    Level.MUST,
    title="Token counts are missing or malformed",
    harm=Harm.RECORDS,
    evidence=f"{SDK_TYPES} OpenAI leaves out a legacy `completion_tokens` of zero.",
    breaks="Cost and quota accounting raises, or counts nothing.",
)
def usage(reply: Reply) -> Breaches:
    """`usage` holds its token counts, as integers that are not negative."""
    yield from type_mismatches(reply, "usage")
    if not (counts := reply.usage):
        return
    for key, count in counts.raw.items():
        if key.endswith("_tokens") and (as_int(count) or 0) < 0:
            yield expected("a count of 0 or more", str(count), counts.place.at(key))
    legacy = reply.endpoint is Endpoint.COMPLETIONS
    if legacy and counts.completion_tokens is None and counts.total_tokens != counts.prompt_tokens:
        place = counts.place.at("completion_tokens")
        yield expected("usage.completion_tokens to be an integer", "no such key", place)


@field_rule(
    "schema.envelope",
    Level.MUST,
    title="A reply's `id`, `model` or `created` is missing or malformed",
    evidence=SDK_TYPES,
    breaks="Typed clients reject the reply; logs and caches lose their key.",
)
def envelope(reply: Reply) -> Breaches:
    """`id` and `model` are strings that are not empty, and `created` is an integer."""
    yield from type_mismatches(reply, "envelope")
    for event, body in reply.bodies:
        for key in ("id", "model"):
            if body.get(key) == "" and not is_notice(body):
                yield expected(f"{key} to be filled in", "an empty string", Place(event, key))


@field_rule(
    "schema.created-seconds",
    Level.MUST,
    title="A reply's time is in milliseconds",
    harm=Harm.RECORDS,
    evidence="API reference: a Unix timestamp in seconds.",
    breaks="Dates come out wrong or overflow, as do clients that hold `created` in 32 bits.",
)
def created_seconds(reply: Reply) -> Breaches:
    """`created` is in seconds, not milliseconds."""
    for created, place in _creation_times(reply):
        if created > LATEST_SECOND:
            got = f"{show(created)}, which is in milliseconds or finer"
            yield expected("created in Unix seconds", got, place)


@field_rule(
    "schema.created-set",
    Level.SHOULD,
    title="A reply's time is a placeholder",
    harm=Harm.RECORDS,
    evidence="API reference: the time at which the completion was created.",
    breaks="Logs date the reply to 1970.",
)
def created_set(reply: Reply) -> Breaches:
    """`created` is a real time, not a placeholder such as 0."""
    for created, place in _creation_times(reply):
        if created < EARLIEST_SECOND:
            yield expected("created to be the Unix time of the reply", show(created), place)


def _creation_times(reply: Reply) -> Iterator[tuple[int, Place]]:
    """Yields a completion's `created` each time that it changes."""
    latest = None
    if not reply.reader.generates:
        return
    for event, body in reply.bodies:
        created = as_int(body.get("created"))
        if created is not None and created != latest and not is_notice(body):
            yield (latest := created), Place(event, "created")


@rule(
    "schema.content-key",
    Level.SHOULD,
    title="A message has no `content` key",
    evidence="API reference: required. The Python SDK tolerates its absence.",
    breaks='`message["content"]` raises KeyError.',
    on=scopes.chats,
)
def content_key(reply: Reply) -> Breaches:
    """A message has the `content` key, even beside tool calls."""
    for choice in () if reply.streamed else chat_choices(reply.reader):
        entry = choice.entries[0]
        if "content" not in as_dict(entry.raw.get("message")):
            wanted = "message.content to be a string or null"
            yield expected(wanted, "no such key", entry.output_place("content"))
