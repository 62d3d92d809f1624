"""The schema: the response types of the `openai` package, one rule for each group of fields.

Groups are separate so that waiving one deviation does not waive the whole schema.
"""

from collections.abc import Iterator

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.reply.types.chat import is_notice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.mismatches import SDK_TYPES, mistyped
from llmconform.harness.rules.registry import Breaches, expected, rule
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import as_dict, as_int

EARLIEST_SECOND, LATEST_SECOND = 10**9, 10**11  # the years 2001 and 5138


def _group_rule(group: str, level: Level, statement: str, breaks: str) -> None:
    def check(reply: Reply) -> Breaches:
        return mistyped(reply, group)

    check.__doc__ = statement
    rule(f"schema.{group}", level, evidence=SDK_TYPES, breaks=breaks, on=scopes.successes)(check)


_group_rule(
    "object",
    Level.MUST,
    "`object` names the right kind: `chat.completion`, `chat.completion.chunk`, "
    "`text_completion`, `list` or `model`.",
    "The SDK's stream helper skips the chunk, and typed clients reject the reply.",
)
_group_rule(
    "choices",
    Level.MUST,
    "`choices` is an array of objects, each with an integer `index` and its `message` or `delta`.",
    "The SDK raises TypeError or AttributeError.",
)
_group_rule(
    "content",
    Level.MUST,
    "`content` is a string or null, never a list of parts; a legacy `text` is a string.",
    "Callers that join or print the text raise TypeError.",
)
_group_rule(
    "role",
    Level.MUST,
    "A message's `role` is `assistant`.",
    "The message is refused when it is sent back as history.",
)
_group_rule(
    "finish-reason",
    Level.MUST,
    "`finish_reason` is `stop`, `length`, `tool_calls`, `content_filter` or `function_call`. "
    "In a stream it is null until then, never an empty string.",
    "Typed clients reject the reply; others misread whether and why it ended.",
)
_group_rule(
    "calls",
    Level.MUST,
    "`tool_calls` is an array of objects, each holding its `function` or `custom` object.",
    "Callers raise when they read `call.function.name`.",
)
_group_rule(
    "logprobs",
    Level.MUST,
    "Each entry of `logprobs` has a `token`, a numeric `logprob` and a `top_logprobs` array.",
    "Typed clients reject the reply; others raise when they read an entry.",
)
_group_rule(
    "entries",
    Level.MUST,
    "Each model has `id`, `object`, `created` and `owned_by`; each embedding has `object`, "
    "`index` and `embedding`.",
    "Typed clients reject the whole list.",
)
_group_rule(
    "service-tier",
    Level.SHOULD,
    "`service_tier`, if set, is one of OpenAI's values.",
    "Clients that validate the enumeration reject the reply.",
)
_group_rule(
    "other",
    Level.SHOULD,
    "Every other field that OpenAI defines has its type. Unknown fields are always legal.",
    "Typed clients reject the reply.",
)


@rule(
    "schema.usage",
    Level.MUST,
    evidence=f"{SDK_TYPES} OpenAI leaves out a legacy `completion_tokens` of zero.",
    breaks="Cost and quota accounting raises, or counts nothing.",
    on=scopes.successes,
)
def usage(reply: Reply) -> Breaches:
    """`usage` holds its token counts, as integers that are not negative."""
    yield from mistyped(reply, "usage")
    if not (counts := reply.usage):
        return
    for key, count in counts.raw.items():
        if key.endswith("_tokens") and (as_int(count) or 0) < 0:
            yield expected("a count of 0 or more", str(count), counts.place.at(key))
    legacy = reply.endpoint is Endpoint.COMPLETIONS
    if legacy and counts.completion_tokens is None and counts.total_tokens != counts.prompt_tokens:
        place = counts.place.at("completion_tokens")
        yield expected("usage.completion_tokens to be an integer", "no such key", place)


@rule(
    "schema.envelope",
    Level.MUST,
    evidence=SDK_TYPES,
    breaks="Typed clients reject the reply; logs and caches lose their key.",
    on=scopes.successes,
)
def envelope(reply: Reply) -> Breaches:
    """`id` and `model` are strings that are not empty, and `created` is an integer."""
    yield from mistyped(reply, "envelope")
    for event, body in reply.bodies:
        for key in ("id", "model"):
            if body.get(key) == "" and not is_notice(body):
                yield expected(f"{key} to be filled in", "an empty string", Place(event, key))


@rule(
    "schema.created-seconds",
    Level.MUST,
    evidence="API reference: a Unix timestamp in seconds.",
    breaks="Dates come out wrong or overflow, as do clients that hold `created` in 32 bits.",
    on=scopes.successes,
)
def created_seconds(reply: Reply) -> Breaches:
    """`created` is in seconds, not milliseconds."""
    for created, place in _creation_times(reply):
        if created > LATEST_SECOND:
            came = f"{show(created)}, which is in milliseconds or finer"
            yield expected("created in Unix seconds", came, place)


@rule(
    "schema.created-set",
    Level.SHOULD,
    evidence="API reference: the time at which the completion was created.",
    breaks="Logs date the reply to 1970.",
    on=scopes.successes,
)
def created_set(reply: Reply) -> Breaches:
    """`created` is a real time, not a placeholder such as 0."""
    for created, place in _creation_times(reply):
        if created < EARLIEST_SECOND:
            yield expected("created to be the Unix time of the reply", show(created), place)


def _creation_times(reply: Reply) -> Iterator[tuple[int, Place]]:
    """Each change of a completion's `created`."""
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
    evidence="API reference: required. The Python SDK tolerates its absence.",
    breaks='`message["content"]` raises KeyError.',
    on=scopes.chats,
)
def content_key(reply: Reply) -> Breaches:
    """A message has the `content` key, even beside tool calls."""
    for choice in () if reply.streamed else chat_choices(reply.reader):
        piece = choice.pieces[0]
        if "content" not in as_dict(piece.raw.get("message")):
            wanted = "message.content to be a string or null"
            yield expected(wanted, "no such key", piece.output_place("content"))
