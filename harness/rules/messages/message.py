"""The finished message, plain or streamed: what a client acts on, and sends back."""

import re

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import scopes
from llmconform.harness.rules.messages.common import RECORDINGS, messages_rule, reader
from llmconform.harness.rules.registry import Breaches, declare, expected
from llmconform.providers.core.jsonvalues import as_dict, as_list, as_str

CALL_ID = re.compile(r"[a-zA-Z0-9_-]*")
AS_HISTORY = "Anthropic refuses a history that breaks it."


@messages_rule(
    "messages.ids-not-empty",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Agents that group a turn's blocks by `id` mix turns up, and logs name no model.",
    on=scopes.chats,
)
def ids_not_empty(reply: Reply) -> Breaches:
    """A message's `id` and `model` are not empty."""
    message, place = reader(reply).opening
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
    ending, place = reader(reply).ending
    deltas = reader(reply).steps_of("message_delta")
    if reply.streamed and not deltas and not ending.get("stop_reason"):
        last = place._replace(event=len(reply.events), path=None)
        yield expected("message_delta with a stop_reason", "no such event", last)
    elif not ending.get("stop_reason"):
        yield expected("a stop_reason", "none", place.at("stop_reason"))
    for step in deltas:
        if (reason := step.delta.get("stop_reason")) != ending.get("stop_reason") and (
            reason or step is deltas[-1]
        ):
            came = f"{show(reason)} as well as {show(ending.get('stop_reason'))}"
            yield expected("one stop_reason", came, place._replace(event=step.number))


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
    ending, place = reader(reply).ending
    named, reason = ending.get("stop_sequence"), ending.get("stop_reason")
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
    for block in reader(reply).blocks:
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
