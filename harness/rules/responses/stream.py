"""A stream as a whole: how it opens and ends, and how its events are named and numbered."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.response_items import ADDED, DONE, FAMILIES
from llmconform.harness.reply.responses import TERMINAL
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.event_order import Order, out_of_order
from llmconform.harness.rules.mismatches import mistyped
from llmconform.harness.rules.registry import Breaches, expected
from llmconform.harness.rules.responses.common import (
    RECORDINGS,
    opened_streams,
    reading,
    responses_rule,
    whole_streams,
)
from llmconform.providers.core.jsonvalues import as_dict, as_list, as_str

ENDINGS = dict.fromkeys(TERMINAL, "ended")
STREAM: Order = {
    "start": {"response.created": "open"},
    "open": {ADDED: "open", DONE: "open", **ENDINGS},
}


@responses_rule(
    "responses.event-name",
    Level.SHOULD,
    evidence="OpenAI's recordings. Its SDKs and the AI SDK go by `type` alone.",
    breaks="Clients that listen for events by name, as EventSource does, hear none.",
    on=scopes.streams,
    unless=["responses.envelope"],
)
def event_name(reply: Reply) -> Breaches:
    """Every event has an `event:` line that equals its `type`."""
    for event in reply.events:
        if (kind := as_str(as_dict(event.json).get("type"))) and kind != event.name:
            came = "no event line" if event.name == "message" else show(event.name)
            yield expected(f"the event name {show(kind)}", came, Place(event.number))


@responses_rule(
    "responses.sequence-number",
    Level.SHOULD,
    evidence="OpenAI's recordings since June 2025, and the types of its SDK.",
    breaks="Typed clients that require the field abandon the turn, and no stream can be resumed.",
    on=opened_streams,
    unless=["responses.stream-order", "responses.item-order", "responses.part-order"],
)
def sequence_number(reply: Reply) -> Breaches:
    """Every event has a `sequence_number`, which counts up from 0 by one."""
    yield from mistyped(reply, "sequence")
    for position, event in enumerate(event for event in reply.events if not event.done):
        sent = as_dict(event.json).get("sequence_number")
        if sent is not None and sent != position:
            place = Place(event.number, "sequence_number")
            yield expected(f"the sequence_number {position}", show(sent), place)


@responses_rule(
    "responses.stream-order",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The stream helpers of both official SDKs raise, or stop reading too soon.",
    on=opened_streams,
)
def stream_order(reply: Reply) -> Breaches:
    """One `response.created` opens the stream, and no item or second ending follows the event
    that ends it."""
    steps = reading(reply).steps
    yield from out_of_order(STREAM, ((step.number, step.type) for step in steps), finished=False)
    terminal = reading(reply).terminal
    for step in steps:
        late = terminal and (step.number or 0) > (terminal.number or 0)
        if step.family in FAMILIES and terminal and late:
            yield expected(f"nothing after {terminal.type}", step.type, step.place("type"))
    if steps and steps[0].type != "response.created" and steps[0].type.startswith("response."):
        yield expected("response.created first", steps[0].type, steps[0].place("type"))


@responses_rule(
    "responses.created-shape",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The SDKs add the streamed items to those that it lists, so indexes point astray.",
    on=opened_streams,
    unless=["responses.envelope"],
)
def created_shape(reply: Reply) -> Breaches:
    """The response in `response.created` has no output yet, and is in progress or queued."""
    for step in reading(reply).steps[:1]:
        response = as_dict(step.json.get("response")) if step.type == "response.created" else {}
        if response.get("output"):
            came = f"{len(as_list(response['output']))} items"
            yield expected("an empty output", came, step.place("response.output"))
        if response.get("status") not in (None, "in_progress", "queued"):
            came = show(response["status"])
            yield expected('the status "in_progress"', came, step.place("response.status"))


@responses_rule(
    "responses.terminal-event",
    Level.MUST,
    evidence="OpenAI's recordings. It never sends `[DONE]`, which is harmless but ends nothing.",
    breaks="Codex and the Agents SDK fail the turn; other clients take half an answer as whole.",
    on=opened_streams,
    explains=["http.request-served"],
)
def terminal_event(reply: Reply) -> Breaches:
    """`response.completed`, `.incomplete` or `.failed` ends the stream, unless an error does."""
    if not (reading(reply).terminal or reply.error or reply.exchange.failure):
        last = reading(reply).steps[-1].type if reading(reply).steps else "no event"
        place = Place(len(reply.events) or None)
        yield expected("response.completed or .incomplete", f"the end after {last}", place)


@responses_rule(
    "responses.terminal-status",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Clients that go by the event and those that go by the status disagree on the outcome.",
    on=opened_streams,
    unless=["responses.envelope"],
    explains=["responses.status"],
)
def terminal_status(reply: Reply) -> Breaches:
    """The event that ends a stream is named for the status of its response."""
    read = reading(reply)
    if read.terminal and (sent := read.response.json.get("status")) != read.terminal.action:
        wanted = f"the status {show(read.terminal.action)} in {read.terminal.type}"
        yield expected(wanted, show(sent), read.response.place.at("status"))


@responses_rule(
    "responses.same-id",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The Python SDK raises, and `previous_response_id` may name nothing.",
    on=scopes.streams,
    unless=["responses.envelope"],
)
def same_id(reply: Reply) -> Breaches:
    """Every response object in a stream has the same id."""
    holders = [step for step in reading(reply).steps if as_dict(step.json.get("response"))]
    for step in holders[1:]:
        first, sent = holders[0].json["response"].get("id"), step.json["response"].get("id")
        if sent != first:
            yield expected(f"the id {show(first)}", show(sent), step.place("response.id"))


@responses_rule(
    "responses.stream-usage",
    Level.SHOULD,
    evidence="Optional in the API reference; OpenAI always sends it.",
    breaks="Cost accounting counts nothing, and agents cannot tell when to compact their context.",
    on=whole_streams,
    unless=["responses.envelope", "responses.usage-names"],
)
def stream_usage(reply: Reply) -> Breaches:
    """The response that ends a stream has `usage`."""
    if not reply.usage:
        yield expected("usage", "none", reading(reply).response.place.at("usage"))
