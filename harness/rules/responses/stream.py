"""Checks the names and the order of a stream's events, for the response and for each item."""

from collections.abc import Container, Iterator
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.responses import (
    ADDED,
    CALL_TEXT,
    DONE,
    FAMILIES,
    JUDGED_ITEM_TYPES,
    TERMINAL,
    PlacedJson,
    ResponseEvent,
    ResponsesReader,
    StreamedItem,
    parts_of,
    text_of,
    whole_deltas,
)
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import (
    Order,
    as_should,
    out_of_order,
    quote_start,
    type_mismatches,
)
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, rule
from llmconform.harness.rules.core.suppressors import JSON_RULES
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_list, as_str

RECORDINGS = "OpenAI's recordings."
ENDINGS = dict.fromkeys(TERMINAL, "ended")
STREAM_ORDER: Order = {
    "start": {"response.created": "open"},
    "open": {ADDED: "open", DONE: "open", **ENDINGS},
}
ITEM_ORDER: Order = {
    "start": {ADDED: "open"},
    "open": {DONE: "closed", "an event about it": "open"},
}
PART_ORDER: Order = {
    "start": {"the part's added event": "open"},
    "open": {
        "a delta": "open",
        "the text's done event": "text done",
        "the part's done event": "closed",
    },
    "text done": {"the part's done event": "closed"},
}
REPEATED_DELTAS = ["stream.text-incremental", "tool-stream.arguments-incremental"]
IDENTITY_KEYS = ("id", "type", "call_id", "name")
# An event that went to the wrong item leaves its own item short, and another with too much.
MISROUTED = ["responses.item-order", "responses.event-fits-item", "responses.event-fields"]
DAMAGED_DELTAS = [*MISROUTED, "responses.part-order", "responses.item-fields", *REPEATED_DELTAS]


def reader_of(reply: Reply) -> ResponsesReader:
    assert isinstance(reply.reader, ResponsesReader)
    return reply.reader


def _parseable_streams(reply: Reply) -> bool:
    """Selects streams with no event lost to bad framing, and none left out on purpose."""
    resumed = "starting_after=" in reply.request.path
    typed = all(event.type for event in reader_of(reply).events)
    return scopes.streams(reply) and reply.parseable and typed and not resumed


def _whole_streams(reply: Reply) -> bool:
    return _parseable_streams(reply) and reply.whole


stream_rule = partial(rule, evidence=RECORDINGS, on=_parseable_streams, dialects=["responses"])


@stream_rule(
    "responses.event-name",
    Level.SHOULD,
    title="A streamed event has a missing or wrong name",
    evidence="OpenAI's recordings. Its SDKs and the AI SDK go by `type` alone.",
    breaks="Clients that listen for events by name, as EventSource does, hear none.",
    on=scopes.streams,
    unless=["responses.envelope"],
)
def event_name(reply: Reply) -> Breaches:
    """Every event has an `event:` line that equals its `type`, unless it came on a WebSocket."""
    for event in () if reply.request.socket else reply.events:
        if (kind := as_str(as_dict(event.json).get("type"))) and kind != event.name:
            got = "no event line" if event.name == "message" else show(event.name)
            yield expected(f"the event name {show(kind)}", got, Place(event.number))


@stream_rule(
    "responses.sequence-number",
    Level.SHOULD,
    title="Streamed events are not numbered in order",
    evidence="OpenAI's recordings since June 2025, and the types of its SDK.",
    breaks="Typed clients that require the field abandon the turn, and no stream can be resumed.",
    unless=["responses.stream-order", "responses.item-order", "responses.part-order"],
)
def sequence_number(reply: Reply) -> Breaches:
    """Every event has a `sequence_number`, which counts up from 0 by one."""
    yield from type_mismatches(reply, "sequence")
    for position, event in enumerate(event for event in reply.events if not event.done):
        sent = as_dict(event.json).get("sequence_number")
        if sent is not None and sent != position:
            place = Place(event.number, "sequence_number")
            yield expected(f"the sequence_number {position}", show(sent), place)


@stream_rule(
    "responses.stream-order",
    Level.MUST,
    title="A stream does not open or end with the right event",
    breaks="The stream helpers of both official SDKs raise, or stop reading too soon.",
)
def stream_order(reply: Reply) -> Breaches:
    """One `response.created` opens the stream, and no item or second ending follows the event
    that ends it."""
    events, terminal = reader_of(reply).events, reader_of(reply).terminal
    yield from out_of_order(STREAM_ORDER, ((event.number, event.type) for event in events))
    for event in events:
        if terminal and event.family in FAMILIES and (event.number or 0) > (terminal.number or 0):
            yield expected(f"nothing after {terminal.type}", event.type, event.place("type"))
    if events and events[0].type != "response.created" and events[0].type.startswith("response."):
        yield expected("response.created first", events[0].type, events[0].place("type"))


@stream_rule(
    "responses.created-shape",
    Level.MUST,
    title="A stream opens with a response that is already filled or finished",
    breaks="The SDKs add the streamed items to those that it lists, so indexes point astray.",
    unless=["responses.envelope"],
)
def created_shape(reply: Reply) -> Breaches:
    """The response in `response.created` has no output yet, and is in progress or queued."""
    for event in reader_of(reply).events[:1]:
        response = as_dict(event.json.get("response")) if event.type == "response.created" else {}
        if response.get("output"):
            got = f"{len(as_list(response['output']))} items"
            yield expected("an empty output", got, event.place("response.output"))
        if response.get("status") not in (None, "in_progress", "queued"):
            got = show(response["status"])
            yield expected('the status "in_progress"', got, event.place("response.status"))


@stream_rule(
    "responses.terminal-event",
    Level.MUST,
    title="A stream ends without its closing event",
    evidence="OpenAI's recordings. It never sends `[DONE]`, which is harmless but ends nothing.",
    breaks="Codex and the Agents SDK fail the turn; other clients take half an answer as whole.",
    explains=["http.request-served"],
)
def terminal_event(reply: Reply) -> Breaches:
    """`response.completed`, `.incomplete` or `.failed` ends the stream, unless an error does."""
    if not (reader_of(reply).terminal or reply.error or reply.exchange.failure):
        last = reader_of(reply).events[-1].type if reader_of(reply).events else "no event"
        place = Place(len(reply.events) or None)
        yield expected("response.completed or .incomplete", f"the end after {last}", place)


@stream_rule(
    "responses.terminal-status",
    Level.MUST,
    title="A stream's closing event contradicts its status",
    breaks="The SDKs' final response has another outcome than the event that ended the stream.",
    unless=["responses.envelope"],
    explains=["responses.status"],
)
def terminal_status(reply: Reply) -> Breaches:
    """The event that ends a stream is named for the status of its response. For a
    `response.completed` whose response says that it is incomplete, and why, this is a SHOULD."""
    reader = reader_of(reply)
    if reader.terminal and (sent := reader.response.json.get("status")) != reader.terminal.action:
        wanted = f"the status {show(reader.terminal.action)} in {reader.terminal.type}"
        place = reader.response.place.at("status")
        reason = as_dict(reader.response.json.get("incomplete_details")).get("reason")
        if reason and (reader.terminal.action, sent) == ("completed", "incomplete"):
            wanted = "response.incomplete for a cut response"
            yield as_should(expected(wanted, "response.completed", place), "cut")
        else:
            yield expected(wanted, show(sent), place)


@stream_rule(
    "responses.same-id",
    Level.MUST,
    title="A response's id changes within its stream",
    breaks="The Python SDK raises, and `previous_response_id` may name nothing.",
    on=scopes.streams,
    unless=["responses.envelope"],
)
def same_id(reply: Reply) -> Breaches:
    """Every response object in a stream has the same id."""
    holders = [event for event in reader_of(reply).events if as_dict(event.json.get("response"))]
    for event in holders[1:]:
        first, sent = holders[0].json["response"].get("id"), event.json["response"].get("id")
        if sent != first:
            yield expected(f"the id {show(first)}", show(sent), event.place("response.id"))


@stream_rule(
    "responses.stream-usage",
    Level.SHOULD,
    title="A stream ends without token counts",
    harm=Harm.RECORDS,
    evidence="Optional in the API reference; OpenAI always sends it.",
    breaks="Cost accounting counts nothing, and agents cannot tell when to compact their context.",
    on=_whole_streams,
    unless=["responses.envelope", "responses.usage-names"],
)
def stream_usage(reply: Reply) -> Breaches:
    """The response that ends a stream has `usage`."""
    if not reply.usage:
        yield expected("usage", "none", reader_of(reply).response.place.at("usage"))


# Each item: it opens, its deltas add up, and it closes in its final form


def _items(reply: Reply, types: Container[str] = JUDGED_ITEM_TYPES) -> list[StreamedItem]:
    """Returns the streamed items of these types. OpenAI itself leaves hosted tools' items open."""
    return [item for item in reader_of(reply).streamed_items if item.type in types]


@stream_rule(
    "responses.item-order",
    Level.MUST,
    title="A streamed item is not opened or closed in order",
    breaks="Without `added` the SDKs raise. Without `done`, Codex and the AI SDK lose the item.",
    unless=["responses.stream-order"],
    explains=["tool.id", "tool.name"],
)
def item_order(reply: Reply) -> Breaches:
    """Every event about a message, a call or reasoning falls between its `output_item.added` and
    its one `output_item.done`, which comes even if the item was cut short."""
    for item in _items(reply):
        first, last = item.events[0], item.events[-1]
        if reply.whole and not item.done:
            yield expected(
                f"{DONE} for a {item.type}", "no such event", last.place("type"), "never done"
            )
        if first.type != ADDED:
            yield expected(f"{ADDED} first for a {item.type}", first.type, first.place("type"))
        named = (
            (e.number, e.type if e.type in (ADDED, DONE) else "an event about it")
            for e in item.events
        )
        yield from out_of_order(ITEM_ORDER, named, of=f"a {item.type}")


@stream_rule(
    "responses.item-index",
    Level.MUST,
    title="A streamed item has the wrong index",
    breaks="The SDKs look an item up by its index, and raise or add to the wrong one.",
    unless=["responses.event-address", "responses.item-order"],
)
def item_index(reply: Reply) -> Breaches:
    """Items are added at the indexes 0, 1, 2 and so on, and each keeps its `output_index`."""
    for position, item in enumerate(reader_of(reply).streamed_items):
        for event in item.events:
            if (sent := event.json.get("output_index")) != position:
                wanted = f"the output_index {position} for this {item.type}"
                yield expected(wanted, show(sent), event.place("output_index"))


@stream_rule(
    "responses.item-stable",
    Level.MUST,
    title="An item's id, type or name changes within its stream",
    breaks="Clients that file deltas by item id, as the AI SDK does, lose them.",
    unless=["responses.event-address", "responses.item-order", "responses.item-fields"],
)
def item_stable(reply: Reply) -> Breaches:
    """An item keeps its id, type, `call_id` and name in every event."""
    for item in _items(reply):
        opened = item.added.json if item.added else {}
        for event in item.events:
            given = {}
            if event.type == DONE:
                closed = as_dict(event.json.get("item"))
                given = {f"item.{key}": (key, closed.get(key)) for key in IDENTITY_KEYS}
            elif event.type != ADDED:
                given = {"item_id": ("id", event.json.get("item_id"))}
            for path, (key, sent) in given.items():
                if opened and sent != opened.get(key):
                    wanted = f"the {key} {show(opened.get(key))} that the item was added with"
                    yield expected(wanted, show(sent), event.place(path))


@stream_rule(
    "responses.event-fits-item",
    Level.MUST,
    title="A streamed event goes to the wrong kind of item",
    breaks="The Python SDK's stream helper raises AssertionError.",
    unless=["responses.item-order"],
    explains=JSON_RULES,
)
def event_fits_item(reply: Reply) -> Breaches:
    """Text events go to messages, argument events to calls, and reasoning events to reasoning."""
    for item in _items(reply):
        for event in item.events:
            if event.family in FAMILIES and item.type not in FAMILIES[event.family].item_types:
                wanted = f"{event.type} to be about a {FAMILIES[event.family].item_types[0]}"
                yield expected(wanted, f"a {item.type}", event.place("output_index"))


def _event_label(event: ResponseEvent) -> str:
    if event.action == "delta":
        return "a delta"
    return f"the {'text' if FAMILIES[event.family].text_key else 'part'}'s {event.action} event"


def _announced_parts(item: StreamedItem) -> Iterator[tuple[str, int, list[ResponseEvent]]]:
    """Yields the parts that need an `added` event.

    Raw reasoning is left out. Servers differ on it, and OpenAI sends none.
    """
    for (parts, index), events in item.parts.items():
        if parts == "summary" or (parts and item.type == "message"):
            yield parts, index, events


@stream_rule(
    "responses.part-order",
    Level.MUST,
    title="Streamed text goes to a part that is not open",
    breaks="The stream helpers of both official SDKs raise IndexError or the like.",
    unless=MISROUTED,
)
def part_order(reply: Reply) -> Breaches:
    """The parts of a message or a summary are added in order, and deltas go to an open part."""
    for item in _items(reply):
        for position, (parts, index, events) in enumerate(_announced_parts(item)):
            named = ((event.number, _event_label(event)) for event in events)
            yield from out_of_order(PART_ORDER, named, of=f"{parts}[{index}]")
            if index != position:
                key = f"{parts}_index"
                yield expected(f"the {key} {position}", str(index), events[0].place(key))


@stream_rule(
    "responses.part-done",
    Level.SHOULD,
    title="Streamed text or arguments lack their closing event",
    breaks="Callers that act on these events, as for parsed output, never do.",
    on=_whole_streams,
    unless=[*MISROUTED, "responses.part-order"],
)
def part_done(reply: Reply) -> Breaches:
    """Streamed text ends with `output_text.done` and `content_part.done`, and streamed arguments
    with their own `done`."""
    for item in _items(reply):
        announced = {(parts, index) for parts, index, _ in _announced_parts(item)}
        for key, events in item.parts.items():
            closed = {event.family for event in events if event.action == "done"}
            for event in events:
                opens = event.action == "added" and key in announced
                if (opens or event.action == "delta") and event.family not in closed:
                    wanted = f"response.{event.family}.done"
                    yield expected(wanted, "no such event", events[-1].place("type"))


def _sum_mismatches(item: StreamedItem) -> Breaches:
    """Yields a breach where the event that closes a part or an item differs from its deltas."""
    for (parts, index), events in item.parts.items():
        if not any(event.action == "delta" for event in events):
            continue
        opening = [_text_in(item.added, parts, index)] if item.added else []
        joined = "".join(opening + [_event_text(e) for e in events if e.action != "done"])
        closings = [(_event_text(e), Place(e.number)) for e in events if e.action == "done"]
        if item.done and (item.type != "reasoning" or parts_of(item.done, parts)):
            closings.append((_text_in(item.done, parts, index), item.done.place))
        for text, place in closings:
            if text != joined:
                start = quote_start(text, joined)
                wanted = f"what the deltas add up to, {show(joined[start:])}"
                yield expected(wanted, show(text[start:]), place)


def _event_text(event: ResponseEvent) -> str:
    key = "delta" if event.action == "delta" else FAMILIES[event.family].text_key
    return as_str(event.json.get(key)) if key else text_of(as_dict(event.json.get("part")))


def _text_in(item: PlacedJson, parts: str, index: int) -> str:
    if not parts:
        return "".join(delta.text for delta in whole_deltas(item))
    listed = as_list(item.json.get(parts))
    return text_of(as_dict(listed[index])) if 0 <= index < len(listed) else ""


@stream_rule(
    "responses.text-adds-up",
    Level.MUST,
    title="Streamed text differs from the finished text",
    harm=Harm.OUTPUT,
    breaks="What the user watched arrive is not what the client stores.",
    unless=DAMAGED_DELTAS,
    explains=[*JSON_RULES, "usage.covers-output"],
)
def text_adds_up(reply: Reply) -> Breaches:
    """A part's opening text and its deltas add up to the text in each event that closes it."""
    for item in _items(reply, ["message"]):
        yield from _sum_mismatches(item)


@stream_rule(
    "responses.arguments-add-up",
    Level.MUST,
    title="Streamed arguments differ from the finished arguments",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    breaks="Clients that join the deltas run the tool with other arguments than those that do not.",
    unless=DAMAGED_DELTAS,
    explains=[*JSON_RULES, "usage.covers-output"],
)
def arguments_add_up(reply: Reply) -> Breaches:
    """If a call has deltas, they add up to its arguments or input in each event that closes it."""
    for item in _items(reply, CALL_TEXT):
        yield from _sum_mismatches(item)


@stream_rule(
    "responses.reasoning-adds-up",
    Level.SHOULD,
    title="Streamed reasoning differs from the finished reasoning",
    breaks="The reasoning that was shown is not that which is stored.",
    unless=DAMAGED_DELTAS,
)
def reasoning_adds_up(reply: Reply) -> Breaches:
    """The deltas of reasoning, or of its summary, add up to the text in the events that close
    it."""
    for item in _items(reply, ["reasoning"]):
        yield from _sum_mismatches(item)


def _stable_fields(item: PlacedJson) -> dict[str, object]:
    """Returns the fields of an item that must not change. OpenAI's `encrypted_content` does."""
    content = "".join(delta.text for delta in whole_deltas(item))
    keys = (*IDENTITY_KEYS[1:], "namespace")
    fields: dict[str, object] = {key: item.json.get(key) or None for key in keys}
    return fields if item.json.get("type") == "reasoning" else fields | {"content": content}


@stream_rule(
    "responses.final-output",
    Level.MUST,
    title="The final response differs from what was streamed",
    harm=Harm.OUTPUT,
    breaks="The SDKs' final response, which most callers read, is not what was streamed.",
    on=_whole_streams,
    unless=[
        "responses.envelope",
        "responses.item-order",
        "responses.item-stable",
        "responses.item-fields",
        "responses.text-adds-up",
        "responses.arguments-add-up",
    ],
)
def final_output(reply: Reply) -> Breaches:
    """The final `output` has the streamed items in order, with the same ids, names, text and
    arguments. That an item keeps its own `id` is a SHOULD."""
    reader = reader_of(reply)
    streamed = [item.done for item in _items(reply) if item.done]
    final = [item for item in reader.output if as_str(item.json.get("type")) in JUDGED_ITEM_TYPES]
    kinds = [[as_str(item.json.get("type")) for item in items] for items in (streamed, final)]
    if kinds[0] != kinds[1]:
        wanted = f"the streamed items {show(kinds[0])} in the final output"
        yield expected(wanted, show(kinds[1]), reader.response.place.at("output"))
        return
    for closed, kept in zip(streamed, final, strict=True):
        now = _stable_fields(kept)
        for key, value in _stable_fields(closed).items():
            if now[key] != value:
                wanted = f"the {key} {show(value)} of the streamed {closed.json['type']}"
                yield expected(wanted, show(now[key]), kept.place)
    for (closed_item, _), (kept_item, place) in zip(streamed, final, strict=True):
        if (old := closed_item.get("id") or None) != (new := kept_item.get("id") or None):
            wanted = f"the id {show(old)} of the streamed {closed_item['type']}"
            yield as_should(expected(wanted, show(new), place), "item id")
