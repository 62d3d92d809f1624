"""The life of each item in a stream: it opens, its deltas add up, and it closes as it ends up."""

from collections.abc import Iterator
from itertools import takewhile

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.response_items import (
    ADDED,
    CALL_TEXT,
    DONE,
    FAMILIES,
    ItemCopy,
    ResponseEvent,
    StreamedItem,
)
from llmconform.harness.reply.responses import parts_of, text_of, whole_deltas
from llmconform.harness.reply.types.responses import JUDGED_ITEMS
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.event_order import Order, out_of_order
from llmconform.harness.rules.registry import Breaches, expected
from llmconform.harness.rules.responses.common import (
    JSON_RULES,
    RECORDINGS,
    opened_streams,
    reading,
    responses_rule,
    whole_streams,
)
from llmconform.providers.core.jsonvalues import as_dict, as_list, as_str

ITEM: Order = {
    "start": {ADDED: "open"},
    "open": {DONE: "closed", "an event about it": "open"},
}
PART: Order = {
    "start": {"the part's added event": "open"},
    "open": {"a delta": "open", "the text's done event": "said", "the part's done event": "closed"},
    "said": {"the part's done event": "closed"},
}
RESTATED = ["stream.text-incremental", "tool-stream.arguments-incremental"]
IDENTITY = ("id", "type", "call_id", "name")
# An event that went astray leaves its own item short, and another with too much.
ASTRAY = ["responses.item-order", "responses.event-fits-item", "responses.event-fields"]


def _items(reply: Reply) -> list[StreamedItem]:
    """But for the work of hosted tools, which OpenAI itself leaves open."""
    return [item for item in reading(reply).streamed_items if item.type in JUDGED_ITEMS]


@responses_rule(
    "responses.item-order",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Without `added` the SDKs raise. Without `done`, Codex and the AI SDK lose the item.",
    on=opened_streams,
    unless=["responses.stream-order"],
    explains=["tool.id", "tool.name"],
)
def item_order(reply: Reply) -> Breaches:
    """Every event about a message, a call or reasoning falls between its `output_item.added` and
    its one `output_item.done`, which comes even if the item was cut short."""
    for item in _items(reply):
        first, last = item.steps[0], item.steps[-1]
        if reply.whole and not item.done:
            yield expected(f"{DONE} for a {item.type}", "no such event", last.place("type"))
        if first.type != ADDED:
            yield expected(f"{ADDED} first for a {item.type}", first.type, first.place("type"))
        named = (
            (s.number, s.type if s.type in (ADDED, DONE) else "an event about it")
            for s in item.steps
        )
        yield from out_of_order(ITEM, named, finished=False, of=f"a {item.type}")


@responses_rule(
    "responses.item-index",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The SDKs look an item up by its index, and raise or add to the wrong one.",
    on=opened_streams,
    unless=["responses.event-address", "responses.item-order"],
)
def item_index(reply: Reply) -> Breaches:
    """Items are added at the indexes 0, 1, 2 and so on, and each keeps its `output_index`."""
    for position, item in enumerate(reading(reply).streamed_items):
        for step in item.steps:
            if (sent := step.json.get("output_index")) != position:
                wanted = f"the output_index {position} for this {item.type}"
                yield expected(wanted, show(sent), step.place("output_index"))


@responses_rule(
    "responses.item-stable",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="Clients that file deltas by item id, as the AI SDK does, lose them.",
    on=opened_streams,
    unless=["responses.event-address", "responses.item-order", "responses.item-fields"],
)
def item_stable(reply: Reply) -> Breaches:
    """An item keeps its id, type, `call_id` and name in every event."""
    for item in _items(reply):
        opened = item.added.json if item.added else {}
        for step in item.steps:
            if step.type == DONE:
                said = {
                    f"item.{key}": (key, as_dict(step.json.get("item")).get(key))
                    for key in IDENTITY
                }
            else:
                said = {} if step.type == ADDED else {"item_id": ("id", step.json.get("item_id"))}
            for path, (key, sent) in said.items():
                if opened and sent != opened.get(key):
                    wanted = f"the {key} {show(opened.get(key))} that the item was added with"
                    yield expected(wanted, show(sent), step.place(path))


@responses_rule(
    "responses.event-fits-item",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The Python SDK's stream helper raises AssertionError.",
    on=opened_streams,
    unless=["responses.item-order"],
    explains=JSON_RULES,
)
def event_fits_item(reply: Reply) -> Breaches:
    """Text events go to messages, argument events to calls, and reasoning events to reasoning."""
    for item in _items(reply):
        for step in item.steps:
            if step.family in FAMILIES and item.type not in FAMILIES[step.family].item_types:
                wanted = f"{step.type} to be about a {FAMILIES[step.family].item_types[0]}"
                yield expected(wanted, f"a {item.type}", step.place("output_index"))


def _role(step: ResponseEvent) -> str:
    if step.action == "delta":
        return "a delta"
    return f"the {'text' if FAMILIES[step.family].text_key else 'part'}'s {step.action} event"


def _framed_parts(item: StreamedItem) -> Iterator[tuple[str, int, list[ResponseEvent]]]:
    """Those that must be announced. Servers differ on raw reasoning, of which OpenAI sends none."""
    for (parts, index), steps in item.parts.items():
        if parts == "summary" or (parts and item.type == "message"):
            yield parts, index, steps


@responses_rule(
    "responses.part-order",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The stream helpers of both official SDKs raise IndexError or the like.",
    on=opened_streams,
    unless=ASTRAY,
)
def part_order(reply: Reply) -> Breaches:
    """The parts of a message or a summary are added in order, and deltas go to an open part."""
    for item in _items(reply):
        for position, (parts, index, steps) in enumerate(_framed_parts(item)):
            named = ((step.number, _role(step)) for step in steps)
            yield from out_of_order(PART, named, finished=False, of=f"{parts}[{index}]")
            if index != position:
                key = f"{parts}_index"
                yield expected(f"the {key} {position}", str(index), steps[0].place(key))


@responses_rule(
    "responses.part-done",
    Level.SHOULD,
    evidence=RECORDINGS,
    breaks="Callers that act on these events, as for parsed output, never do.",
    on=whole_streams,
    unless=[*ASTRAY, "responses.part-order"],
)
def part_done(reply: Reply) -> Breaches:
    """Streamed text ends with `output_text.done` and `content_part.done`, and streamed arguments
    with their own `done`."""
    for item in _items(reply):
        framed = {(parts, index) for parts, index, _ in _framed_parts(item)}
        for key, steps in item.parts.items():
            closed = {step.family for step in steps if step.action == "done"}
            for step in steps:
                owed = step.action == "delta" or (step.action == "added" and key in framed)
                if owed and step.family not in closed:
                    wanted = f"response.{step.family}.done"
                    yield expected(wanted, "no such event", steps[-1].place("type"))


def _sums(item: StreamedItem) -> Breaches:
    """Where an event that closes a part, or the item, differs from the deltas before it."""
    for (parts, index), steps in item.parts.items():
        if not any(step.action == "delta" for step in steps):
            continue
        opening = [_text_in(item.added, parts, index)] if item.added else []
        joined = "".join(opening + [_said_by(step) for step in steps if step.action != "done"])
        closings = [(_said_by(step), Place(step.number)) for step in steps if step.action == "done"]
        if item.done and (item.type != "reasoning" or parts_of(item.done, parts)):
            closings.append((_text_in(item.done, parts, index), item.done.place))
        for text, place in closings:
            if text != joined:
                start = max(sum(takewhile(bool, map(str.__eq__, text, joined))) - 20, 0)
                wanted = f"what the deltas add up to, {show(joined[start:])}"
                yield expected(wanted, show(text[start:]), place)


def _said_by(step: ResponseEvent) -> str:
    key = "delta" if step.action == "delta" else FAMILIES[step.family].text_key
    return as_str(step.json.get(key)) if key else text_of(as_dict(step.json.get("part")))


def _text_in(item: ItemCopy, parts: str, index: int) -> str:
    if not parts:
        return "".join(delta.text for delta in whole_deltas(item))
    listed = as_list(item.json.get(parts))
    return text_of(as_dict(listed[index])) if 0 <= index < len(listed) else ""


def _sum_rule(name: str, level: Level, kinds: tuple[str, ...], statement: str, breaks: str) -> None:
    def check(reply: Reply) -> Breaches:
        return (breach for item in _items(reply) if item.type in kinds for breach in _sums(item))

    check.__doc__ = statement
    responses_rule(
        f"responses.{name}",
        level,
        evidence=RECORDINGS,
        breaks=breaks,
        on=opened_streams,
        unless=[*ASTRAY, *("responses.part-order", "responses.item-fields"), *RESTATED],
        explains=[*JSON_RULES, "usage.covers-output"] if level is Level.MUST else [],
    )(check)


_sum_rule(
    "text-adds-up",
    Level.MUST,
    ("message",),
    "A part's opening text and its deltas add up to the text in each event that closes it.",
    "What the user watched arrive is not what the client stores.",
)
_sum_rule(
    "arguments-add-up",
    Level.MUST,
    tuple(CALL_TEXT),
    "If a call has deltas, they add up to its arguments or input in each event that closes it.",
    "Clients that join the deltas run the tool with other arguments than those that do not.",
)
_sum_rule(
    "reasoning-adds-up",
    Level.SHOULD,
    ("reasoning",),
    "The deltas of reasoning, or of its summary, add up to the text in the events that close it.",
    "The reasoning that was shown is not that which is stored.",
)


def _essence(item: ItemCopy) -> dict[str, object]:
    """What must not change. OpenAI's `encrypted_content` does."""
    said = "".join(delta.text for delta in whole_deltas(item))
    keys = (*IDENTITY[1:], "namespace", "id")
    essence: dict[str, object] = {key: item.json.get(key) or None for key in keys}
    return essence if item.json.get("type") == "reasoning" else essence | {"content": said}


@responses_rule(
    "responses.final-output",
    Level.MUST,
    evidence=RECORDINGS,
    breaks="The SDKs' final response, which most callers read, is not what was streamed.",
    on=whole_streams,
    unless=[
        *("responses.envelope", "responses.item-order", "responses.item-stable"),
        *("responses.item-fields", "responses.text-adds-up", "responses.arguments-add-up"),
    ],
)
def final_output(reply: Reply) -> Breaches:
    """The final `output` has the streamed items in order, with the same ids, names, text and
    arguments."""
    read = reading(reply)
    streamed = [item.done for item in _items(reply) if item.done]
    final = [item for item in read.output if as_str(item.json.get("type")) in JUDGED_ITEMS]
    kinds = [[as_str(item.json.get("type")) for item in items] for items in (streamed, final)]
    if kinds[0] != kinds[1]:
        wanted = f"the streamed items {show(kinds[0])} in the final output"
        yield expected(wanted, show(kinds[1]), read.response.place.at("output"))
        return
    for closed, kept in zip(streamed, final, strict=True):
        now = _essence(kept)
        for key, value in _essence(closed).items():
            if now[key] != value:
                wanted = f"the {key} {show(value)} of the streamed {closed.json['type']}"
                yield expected(wanted, show(now[key]), kept.place)
