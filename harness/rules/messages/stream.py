"""A stream as a whole: its events' names, and how it starts and ends."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.messages import BLOCK_EVENTS
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.event_order import Order, out_of_order
from llmconform.harness.rules.messages.common import (
    ACCUMULATOR,
    RECORDINGS,
    legible_streams,
    messages_rule,
    ran_out,
    reader,
)
from llmconform.harness.rules.registry import Breaches, expected
from llmconform.providers.core.jsonvalues import as_dict

# `ping`, `error` and unknown events may come anywhere. Each rule has its own view of the order,
# since clients differ in which departures they survive.
OTHERS = (*BLOCK_EVENTS, "message_delta", "message_stop")
STARTING: Order = {"new": {"message_start": "open"}, "open": dict.fromkeys(OTHERS, "open")}
ENDING: Order = {
    "open": {**dict.fromkeys(OTHERS, "open"), "message_stop": "done"},
}
SUMMING_UP: Order = {
    "blocks": {**dict.fromkeys(BLOCK_EVENTS, "blocks"), "message_delta": "summed up"},
    "summed up": {"message_delta": "summed up"},
}


def _events(reply: Reply) -> list[tuple[int | None, str]]:
    return [(step.number, step.kind) for step in reader(reply).steps]


@messages_rule(
    "messages.event-name",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The official SDKs go by the name, so they skip the event or see an empty stream.",
    on=scopes.chat_streams,
    unless=["sse.blank-line-between"],
)
def event_name(reply: Reply) -> Breaches:
    """Each event has an `event:` line that equals the `type` in its data."""
    for event in reply.events:
        kind = as_dict(event.json).get("type")
        if isinstance(kind, str) and event.name != kind:
            came = "no such line" if event.name == "message" else show(f"event: {event.name}")
            yield expected(f"the line {show(f'event: {kind}')}", came, Place(event.number))


@messages_rule(
    "messages.no-done",
    Level.SHOULD,
    evidence=f"{RECORDINGS} The official SDKs skip it.",
    breaks="A client that parses every payload as JSON raises.",
    on=scopes.chat_streams,
)
def no_done(reply: Reply) -> Breaches:
    """A stream has no `[DONE]`."""
    for event in reply.events:
        if event.done:
            yield expected("only JSON events", "[DONE]", Place(event.number))


@messages_rule(
    "messages.start",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The SDKs raise an error about the order of events.",
    on=legible_streams,
)
def start(reply: Reply) -> Breaches:
    """One `message_start` opens the stream, and there is no other."""
    for step in reader(reply).steps_of("message_start")[1:2]:
        yield expected("one message_start", "a second", Place(step.number, "type"))
    yield from out_of_order(STARTING, _events(reply), finished=False)


@messages_rule(
    "messages.start-empty",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The SDKs put each block after those in the start, so its deltas go to the wrong one.",
    on=legible_streams,
    explains=["messages.block-index"],
)
def start_empty(reply: Reply) -> Breaches:
    """The message in `message_start` has no content and no stop reason yet."""
    message, place = reader(reply).opening
    if any(block.by_code for block in reader(reply).blocks):  # which may come whole in the start
        return
    for key in ("content", "stop_reason"):
        if message.get(key):
            yield expected(f"no {key} in message_start", show(message[key]), place.at(key))


@messages_rule(
    "messages.stop",
    Level.MUST,
    evidence=ACCUMULATOR,
    breaks="The TypeScript SDK raises, and other clients take part of a reply for the whole.",
    on=legible_streams,
    unless=["http.request-served"],
)
def stop(reply: Reply) -> Breaches:
    """One `message_stop` ends the stream, unless an `error` event does."""
    yield from out_of_order(ENDING, _events(reply), finished=False)
    if ran_out(reply) and not reader(reply).steps_of("message_stop"):
        came = f"the end of the body after event {len(reply.events)}"
        yield expected("message_stop", came, Place(len(reply.events) or None))


@messages_rule(
    "messages.blocks-before-delta",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="A client that ends the turn at `message_delta` loses what follows.",
    on=legible_streams,
    unless=["messages.start", "messages.stop"],
)
def blocks_before_delta(reply: Reply) -> Breaches:
    """No event of a block follows `message_delta`."""
    yield from out_of_order(SUMMING_UP, _events(reply), finished=False)
