"""Checks the message that a reply holds, plain or streamed, or the error in its place."""

import re
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import CACHE_COUNTS, KINDS, prompt_total
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import as_should, type_rule
from llmconform.harness.rules.core.registry import ERRORS, Breaches, Harm, declare, expected, rule
from llmconform.harness.rules.core.suppressors import ARGUMENT_RULES
from llmconform.harness.rules.messages.stream import RECORDINGS, reader_of
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_int, as_list, as_str
from llmconform.providers.dialects.messages import ERROR_TYPES

CALL_ID = re.compile(r"[a-zA-Z0-9_-]*")
SDK_TYPES = "The response types of the `anthropic` package."
AS_HISTORY = "Anthropic refuses a history that breaks it."
LONG_PREFIX_TOKENS = 256  # a shorter one is often half of its prompt by chance
TYPED_STATUSES = (400, 401, 403, 404, 413, 429)  # each has an error type of its own

messages_rule = partial(rule, evidence=RECORDINGS, on=scopes.chats, dialects=["messages"])
schema_rule = partial(type_rule, evidence=SDK_TYPES, dialects=["messages"])


def _deltas_supply_input(reply: Reply) -> bool:
    """Returns whether each call that starts with no `input` gets it from its deltas."""
    calls = (block for block in reader_of(reply).blocks if block.kind == "tool_use")
    faulty = (call for call in calls if not isinstance(call.start.get("input"), dict))
    return all("input" not in call.start and call.joined("tool_use") for call in faulty)


schema_rule(
    "messages.type-and-role",
    Level.MUST,
    "A message has the `type` `message` and the `role` `assistant`, and each event has a `type`.",
    "Typed clients reject the reply, and a turn with no role is refused as history.",
    title="A message or event has a missing or wrong type or role",
)
schema_rule(
    "messages.envelope",
    Level.MUST,
    "A message has a string `id` and a string `model`.",
    "Typed clients reject the reply, and agents that group a turn's blocks by `id` mix turns up.",
    title="A message lacks its `id` or `model`",
)
schema_rule(
    "messages.content",
    Level.MUST,
    "`content` is an array of blocks. A text or thinking block has its string, even as it starts.",
    "The Python SDK raises TypeError as it adds a delta, and the Vercel AI SDK rejects the block.",
    title="A message's content is malformed",
    explains=["finish.stop-has-output"],
)
schema_rule(
    "messages.call-input",
    Level.MUST,
    "A `tool_use` block has an object as its `input`. That it has one as it starts is a SHOULD, "
    "if deltas follow.",
    "The tool gets a string or nothing, and the block is refused as history.",
    title="A tool call's input is missing or not an object",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    survived=_deltas_supply_input,
    explains=[*ARGUMENT_RULES, "tool.arguments-encoded-once", "tool.loose-arguments"],
)
schema_rule(
    "messages.signature",
    Level.MUST,
    "A signature is a string, and a plain reply's thinking block has one. It may be empty.",
    "The Vercel AI SDK rejects the reply, and Anthropic refuses the block as history.",
    title="A thinking block has no signature",
)
schema_rule(
    "messages.events",
    Level.MUST,
    "Each event of a block has an integer `index`, and each `delta` has its `type` and its string.",
    "The SDKs' accumulators raise.",
    title="A streamed event lacks its index or content",
)
schema_rule(
    "messages.stop-reason",
    Level.MUST,
    "`stop_reason` is one of Anthropic's values, and `stop_sequence` is a string or null.",
    "Agent loops cannot tell an answer from a call or a cut.",
    title="A message has an unknown `stop_reason`",
    explains=["finish.calls-have-reason", "finish.reason-has-calls", "finish.length-when-cut"],
)
schema_rule(
    "messages.usage",
    Level.MUST,
    "A message has `usage` with integer `input_tokens` and `output_tokens`, even as it starts. "
    "`message_delta` has `usage.output_tokens`, and a token count has `input_tokens`.",
    "The SDKs' accumulators and the Vercel AI SDK raise.",
    title="Token counts are missing or malformed",
    explains=["usage.present"],
)
schema_rule(
    "messages.other",
    Level.SHOULD,
    "Every other field that the SDK knows has the SDK's type.",
    "Typed clients reject the reply.",
    title="A field of a message has the wrong type",
)


@messages_rule(
    "messages.ids-not-empty",
    Level.MUST,
    title="A message's `id` or `model` is empty",
    breaks="Agents that group a turn's blocks by `id` mix turns up, and logs name no model.",
)
def ids_not_empty(reply: Reply) -> Breaches:
    """A message's `id` and `model` are not empty."""
    message, place = reader_of(reply).message
    for key in ("id", "model"):
        if message.get(key) == "":
            yield expected(f"the message's {key}", "an empty string", place.at(key))


@messages_rule(
    "messages.stop-reason-given",
    Level.MUST,
    title="A message does not have one `stop_reason`",
    evidence="API reference: `stop_reason` is null only in `message_start`.",
    breaks="Agent loops cannot tell an answer from a call or a cut.",
    unless=["messages.stop-reason"],
)
def stop_reason_given(reply: Reply) -> Breaches:
    """A message has one stop reason. In a stream, `message_delta` gives it."""
    holder, place = reader_of(reply).stop_holder
    reason, deltas = holder.get("stop_reason"), reader_of(reply).events_of("message_delta")
    if not reason and reply.streamed and not deltas:
        wanted = "message_delta with a stop_reason"
        yield expected(wanted, "no such event", Place(len(reply.events)))
    elif not reason:
        yield expected("a stop_reason", "none", place.at("stop_reason"))
    for event in deltas:
        other = event.delta.get("stop_reason")
        if other != reason and (other or event is deltas[-1]):
            got = f"{show(other)} as well as {show(reason)}"
            yield expected("one stop_reason", got, Place(event.number, place.path))


@messages_rule(
    "messages.stop-sequence-named",
    Level.MUST,
    title="A message names the wrong stop sequence",
    evidence="API reference: `stop_sequence`.",
    breaks="A caller with several stop sequences cannot tell which one ended the text.",
    unless=["messages.stop-reason", "http.known-request"],
)
def stop_sequence_named(reply: Reply) -> Breaches:
    """`stop_sequence` is one of those requested when that is the reason, and otherwise null."""
    holder, place = reader_of(reply).stop_holder
    named, reason = holder.get("stop_sequence"), holder.get("stop_reason")
    if reason == "stop_sequence" and named not in reply.asked.stops:
        wanted = f"stop_sequence to be one of {show(reply.asked.stops)}"
        yield expected(wanted, show(named), place.at("stop_sequence"))
    if reason != "stop_sequence" and named:
        wanted = f"no stop_sequence with the stop_reason {show(reason)}"
        yield expected(wanted, show(named), place.at("stop_sequence"))


@messages_rule(
    "messages.text-not-empty",
    Level.MUST,
    title="A message has an empty text block",
    evidence=f"{RECORDINGS} {AS_HISTORY}",
    breaks="The next request is refused, once the conversation reaches Anthropic's own service.",
    unless=["messages.content", "messages.events", "messages.block-open"],
)
def text_not_empty(reply: Reply) -> Breaches:
    """No text block is empty, though a stream with no text or call may hold one with no delta.
    Where it is the whole of an empty answer, which the SDKs return as that, this is a SHOULD."""
    blocks = () if reader_of(reply).is_blank() else reader_of(reply).blocks
    for block in blocks:
        if block.kind == "text" and not block.whole["text"]:
            breach = expected("text in a text block", "an empty one", block.place.at("text"))
            yield breach if len(blocks) > 1 else as_should(breach, "empty answer")


@messages_rule(
    "messages.call-id-characters",
    Level.MUST,
    title="A tool call's id has forbidden characters",
    feature=Feature.TOOLS,
    evidence=f"API reference: the pattern of a `tool_use` id. {AS_HISTORY}",
    breaks="The next request is refused by any server that checks it.",
)
def call_id_characters(reply: Reply) -> Breaches:
    """A call's id consists of letters, digits, `_` and `-`."""
    for call in reply.calls:
        if not CALL_ID.fullmatch(call.id):
            yield expected("an id of letters, digits, _ and -", show(call.id), call.id_place)


@messages_rule(
    "messages.call-id-new",
    Level.MUST,
    title="A tool call reuses an earlier id",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence=f"{RECORDINGS} {AS_HISTORY}",
    breaks="Agents match results by id, so they drop the call or give it an earlier result.",
    explains=["tool.id-unique"],
)
def call_id_new(reply: Reply) -> Breaches:
    """A call's id is new to the whole conversation."""
    history = (as_list(as_dict(m).get("tool_calls")) for m in reply.asked.params["messages"])
    seen = {as_str(call.get("id")) for calls in history for call in calls}
    for call in reply.calls:
        if call.id and call.id in seen:
            yield expected("a new id for each call", f"{show(call.id)} again", call.id_place)
        seen.add(call.id)


declare(
    "messages.stop-sequence-reported",
    Level.MUST,
    "A reply that a stop sequence ended has the `stop_reason` `stop_sequence`, and names it.",
    title="A reply that a stop sequence ended is reported as finished",
    evidence="API reference: `stop_sequences`.",
    breaks="The caller takes a text that was stopped for one that was finished.",
    by_case=False,
)


# Usage: the prompt is the sum of three counts, and a stream gives them twice


@messages_rule(
    "messages.cache-apart",
    Level.SHOULD,
    title="Cached tokens are counted twice",
    harm=Harm.RECORDS,
    evidence=f"{RECORDINGS} The counts could match by chance, so this does not gate.",
    breaks="Clients add the three counts, so the context and the cost are doubled.",
)
def cache_apart(reply: Reply) -> Breaches:
    """`input_tokens` leaves out cached tokens, so it is not the sum of the two cache counts."""
    if not (usage := reply.usage):
        return
    cached = sum(as_int(usage.raw.get(name)) or 0 for name in CACHE_COUNTS)
    wrote_to_cache = as_int(usage.raw.get("cache_creation_input_tokens"))
    if (wrote_to_cache or cached >= LONG_PREFIX_TOKENS) and cached == usage.raw.get("input_tokens"):
        got = f"{cached}, the very sum of the two cache counts"
        yield expected("input_tokens without cached tokens", got, usage.place.at("input_tokens"))


@messages_rule(
    "messages.counts-not-negative",
    Level.MUST,
    title="A token count is negative",
    harm=Harm.RECORDS,
    breaks="The context and the cost are understated.",
    explains=["usage.breakdown"],
)
def counts_not_negative(reply: Reply) -> Breaches:
    """No count is below zero, as when cached tokens are subtracted twice."""
    if not (usage := reply.usage):
        return
    for name in ("input_tokens", "output_tokens", *CACHE_COUNTS):
        if (as_int(usage.raw.get(name)) or 0) < 0:
            yield expected(f"{name} of zero or more", show(usage.raw[name]), usage.place.at(name))


@messages_rule(
    "messages.start-counts-prompt",
    Level.SHOULD,
    title="A stream opens without the prompt's token count",
    harm=Harm.RECORDS,
    breaks="Clients that read the prompt's size from `message_start` lose track of the context.",
    on=scopes.streamed_generations,
    unless=["messages.usage", "usage.nonzero"],
)
def start_counts_prompt(reply: Reply) -> Breaches:
    """`message_start` already counts the prompt, as the end of the stream does."""
    message, place = reader_of(reply).message
    early = prompt_total(as_dict(message.get("usage")))
    final = reply.usage.prompt_tokens if reply.usage else None
    # Each tool that the server runs, and each compaction, has the model read a prompt again.
    reread = any(block.kind not in KINDS for block in reader_of(reply).blocks)
    if early is not None and final and early != final and (early == 0 or not reread):
        wanted = f"the {final} prompt tokens that message_delta counts"
        yield expected(wanted, f"{early} in message_start", place.at("usage.input_tokens"))


@messages_rule(
    "messages.count-positive",
    Level.MUST,
    title="The token counter returns zero",
    harm=Harm.RECORDS,
    breaks="An agent takes its context for empty, and never compacts it.",
    on=scopes.answers,
)
def count_positive(reply: Reply) -> Breaches:
    """`count_tokens` gives a count above zero."""
    count = as_int(as_dict(reply.json).get("input_tokens"))
    if not reply.reader.generates and count is not None and count <= 0:
        yield expected("input_tokens above zero", str(count), Place(path="input_tokens"))


declare(
    "messages.count-agrees",
    Level.SHOULD,
    "`count_tokens` comes within a tenth of what the same prompt is then charged.",
    title="The token counter disagrees with the tokens that are charged",
    harm=Harm.RECORDS,
    evidence="API reference: the count is an estimate, which may differ by a small amount.",
    breaks="An agent compacts too early, or overflows its context.",
)
declare(
    "messages.count-covers-request",
    Level.MUST,
    "`count_tokens` counts the system prompt and the tools, as well as the messages.",
    title="The token counter leaves out the system prompt or the tools",
    harm=Harm.RECORDS,
    evidence="API reference: `count_tokens`.",
    breaks="An agent misses most of its context, and overflows it.",
)
declare(
    "messages.cache-adds-up",
    Level.MUST,
    "The three input counts add up to the same prompt, however much of it came from a cache.",
    title="The cached and uncached tokens do not add up to the prompt",
    repeats=True,
    harm=Harm.RECORDS,
    evidence="API reference: the input is the sum of `input_tokens` and the two cache counts.",
    breaks="Clients add the three counts, so the context and the cost are wrong on every turn.",
)


# Errors


@messages_rule(
    "messages.error-envelope",
    Level.SHOULD,
    title="An error is not in the API's format",
    harm=Harm.RECORDS,
    evidence="API reference: errors. The SDKs pick their exception by the status alone.",
    breaks="The Vercel AI SDK reports the status, and loses the message.",
    feature=ERRORS,
    on=lambda reply: scopes.errors(reply) or scopes.streams(reply),
    unless=["error.envelope", "error.not-streamed", "error.invalid-gets-4xx"],
)
def error_envelope(reply: Reply) -> Breaches:
    """An error, as a body or an event, has the `type` `error` and a string `error.type`."""
    event = reply.error_event
    if not (event or reply.error_object):
        return
    body, number = (as_dict(event.json), event.number) if event else (reply.json, None)
    if body.get("type") != "error":
        got = show(body["type"]) if "type" in body else f"no such key among {show(list(body))}"
        yield expected('the type "error" around the error', got, Place(number, "type"))
    if not as_str(kind := as_dict(body.get("error")).get("type")):
        yield expected("error.type to be a string", show(kind), Place(number, "error.type"))


@messages_rule(
    "messages.error-type",
    Level.SHOULD,
    title="An error's type does not fit its status",
    harm=Harm.RECORDS,
    evidence=f"API reference: errors. {RECORDINGS}",
    breaks="Clients that go by the type retry what cannot succeed, or give up on what could.",
    on=scopes.errors,
    unless=["messages.error-envelope", "error.envelope"],
)
def error_type(reply: Reply) -> Breaches:
    """`error.type` fits a 4xx status: `invalid_request_error` for 400, and so on."""
    kind = reply.error_object.get("type")
    if reply.status in TYPED_STATUSES and reply.error_object and kind != ERROR_TYPES[reply.status]:
        wanted = f"the error type {ERROR_TYPES[reply.status]} with HTTP {reply.status}"
        yield expected(wanted, show(kind), Place(path="error.type"))
