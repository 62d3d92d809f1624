"""Checks the finished message, plain or streamed: its ids, stop reason, blocks and usage."""

import re

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import CACHE_COUNTS, prompt_total
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, declare, expected
from llmconform.harness.rules.messages.scopes import RECORDINGS, messages_rule, reader_of
from llmconform.providers.core.jsonvalues import as_dict, as_int, as_list, as_str

CALL_ID = re.compile(r"[a-zA-Z0-9_-]*")
AS_HISTORY = "Anthropic refuses a history that breaks it."
LONG_PREFIX_TOKENS = 256  # a shorter one is often half of its prompt by chance


@messages_rule(
    "messages.ids-not-empty",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Agents that group a turn's blocks by `id` mix turns up, and logs name no model.",
    on=scopes.chats,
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
    evidence="API reference: `stop_reason` is null only in `message_start`.",
    breaks="Agent loops cannot tell an answer from a call or a cut.",
    on=scopes.chats,
    unless=["messages.stop-reason"],
)
def stop_reason_given(reply: Reply) -> Breaches:
    """A message has one stop reason. In a stream, `message_delta` gives it."""
    holder, place = reader_of(reply).stop_holder
    deltas = reader_of(reply).events_of("message_delta")
    if reply.streamed and not deltas and not holder.get("stop_reason"):
        last = place._replace(event=len(reply.events), path=None)
        yield expected("message_delta with a stop_reason", "no such event", last)
    elif not holder.get("stop_reason"):
        yield expected("a stop_reason", "none", place.at("stop_reason"))
    for event in deltas:
        if (reason := event.delta.get("stop_reason")) != holder.get("stop_reason") and (
            reason or event is deltas[-1]
        ):
            got = f"{show(reason)} as well as {show(holder.get('stop_reason'))}"
            yield expected("one stop_reason", got, place._replace(event=event.number))


@messages_rule(
    "messages.stop-sequence-named",
    Level.MUST,
    evidence="API reference: `stop_sequence`.",
    breaks="A caller with several stop sequences cannot tell which one ended the text.",
    on=scopes.chats,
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
    evidence=f"{RECORDINGS} {AS_HISTORY}",
    breaks="The next request is refused, once the conversation reaches Anthropic's own service.",
    on=scopes.chats,
    unless=["messages.content", "messages.events", "messages.block-open"],
)
def text_not_empty(reply: Reply) -> Breaches:
    """No text block is empty."""
    for block in reader_of(reply).blocks:
        if block.kind == "text" and not block.whole["text"]:
            yield expected("text in a text block", "an empty one", block.place.at("text"))


@messages_rule(
    "messages.call-id-characters",
    Level.MUST,
    evidence=f"API reference: the pattern of a `tool_use` id. {AS_HISTORY}",
    breaks="The next request is refused by any server that checks it.",
    on=scopes.chats,
)
def call_id_characters(reply: Reply) -> Breaches:
    """A call's id consists of letters, digits, `_` and `-`."""
    for call in reply.calls:
        if not CALL_ID.fullmatch(call.id):
            yield expected("an id of letters, digits, _ and -", show(call.id), call.id_place)


@messages_rule(
    "messages.call-id-new",
    Level.MUST,
    evidence=f"{RECORDINGS} {AS_HISTORY}",
    breaks="Agents match results by id, so they drop the call or give it an earlier result.",
    on=scopes.chats,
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
    evidence="API reference: `stop_sequences`.",
    breaks="The caller takes a text that was stopped for one that was finished.",
)


# Usage: the prompt is the sum of three counts, and a stream gives them twice


@messages_rule(
    "messages.cache-apart",
    Level.SHOULD,
    evidence=f"{RECORDINGS} The counts could match by chance, so this does not gate.",
    breaks="Clients add the three counts, so the context and the cost are doubled.",
    on=scopes.chats,
)
def cache_apart(reply: Reply) -> Breaches:
    """`input_tokens` leaves out cached tokens, so it is not the sum of the two cache counts."""
    if not (usage := reply.usage):
        return
    cached = sum(as_int(usage.raw.get(name)) or 0 for name in CACHE_COUNTS)
    is_unlikely_by_chance = (
        as_int(usage.raw.get("cache_creation_input_tokens")) or cached >= LONG_PREFIX_TOKENS
    )
    if is_unlikely_by_chance and cached == usage.raw.get("input_tokens"):
        got = f"{cached}, the very sum of the two cache counts"
        yield expected("input_tokens without cached tokens", got, usage.place.at("input_tokens"))


@messages_rule(
    "messages.counts-not-negative",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The context and the cost are understated.",
    on=scopes.chats,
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
    evidence=RECORDINGS,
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
    reread = any(b.kind not in ("text", "thinking", "tool_use") for b in reader_of(reply).blocks)
    if early is not None and final and early != final and (early == 0 or not reread):
        wanted = f"the {final} prompt tokens that message_delta counts"
        yield expected(wanted, f"{early} in message_start", place.at("usage.input_tokens"))


@messages_rule(
    "messages.count-positive",
    Level.MUST,
    evidence=RECORDINGS,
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
    evidence="API reference: the count is an estimate, which may differ by a small amount.",
    breaks="An agent compacts too early, or overflows its context.",
)
declare(
    "messages.count-covers-request",
    Level.MUST,
    "`count_tokens` counts the system prompt and the tools, as well as the messages.",
    evidence="API reference: `count_tokens`.",
    breaks="An agent misses most of its context, and overflows it.",
)
declare(
    "messages.cache-adds-up",
    Level.MUST,
    "The three input counts add up to the same prompt, however much of it came from a cache.",
    evidence="API reference: the input is the sum of `input_tokens` and the two cache counts.",
    breaks="Clients add the three counts, so the context and the cost are wrong on every turn.",
)
