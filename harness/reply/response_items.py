"""Sorts the events of a Responses stream by the item, and the part of it, that each is about.

An event finds its item by id, or else by index, or else as the latest of its kind. So one wrong
address does not scatter an item, and the events are kept for the rules to see what was wrong.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.reply.output import MOST_ENTRIES
from llmconform.harness.results import Place
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_str

ADDED, DONE = "response.output_item.added", "response.output_item.done"
CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}


class Family(NamedTuple):
    """The events whose types begin alike, such as `response.output_text.delta` and `.done`."""

    item_types: tuple[str, ...]  # that they may be about, the usual one first
    parts: str = ""  # the item's list that holds their part; none for a call
    text_key: str = ""  # in their `done` event; none for those that open and close a part


FAMILIES = {
    "content_part": Family(("message", "reasoning"), "content"),
    "output_text": Family(("message",), "content", "text"),
    "refusal": Family(("message",), "content", "refusal"),
    "reasoning_text": Family(("reasoning",), "content", "text"),
    "reasoning_summary_part": Family(("reasoning",), "summary"),
    "reasoning_summary_text": Family(("reasoning",), "summary", "text"),
    "function_call_arguments": Family(("function_call",), "", "arguments"),
    "custom_tool_call_input": Family(("custom_tool_call",), "", "input"),
}


class ResponseEvent(NamedTuple):
    """One event. Its type is `response.FAMILY.ACTION`."""

    number: int | None
    type: str
    family: str
    action: str
    json: Json

    def place(self, path: str) -> Place:
        return Place(self.number, path)


class ItemCopy(NamedTuple):
    """An item as one event, or the final response, has it."""

    json: Json
    place: Place


@dataclass
class StreamedItem:
    type: str
    steps: list[ResponseEvent] = field(default_factory=list)
    added: ItemCopy | None = None
    done: ItemCopy | None = None
    # The steps of each part, by its list and index. A call's text is the part ("", 0).
    parts: dict[tuple[str, int], list[ResponseEvent]] = field(default_factory=dict)
    _latest: dict[str, int] = field(default_factory=dict)  # in each list

    @property
    def copies(self) -> list[ItemCopy]:
        return [copy for copy in (self.added, self.done) if copy]

    def add(self, step: ResponseEvent) -> None:
        self.steps.append(step)
        if step.type in (ADDED, DONE):
            copy = ItemCopy(as_dict(step.json.get("item")), step.place("item"))
            self.type = as_str(copy.json.get("type")) if self.added is None else self.type
            if step.type == ADDED:
                self.added = copy
            else:
                self.done = self.done or copy
            return
        family = FAMILIES[step.family]
        index = as_int(step.json.get(f"{family.parts}_index"))
        if index is None:
            latest = self._latest.get(family.parts, -1)
            index = latest + 1 if step.action == "added" else max(latest, 0)
        self._latest[family.parts] = index
        self.parts.setdefault((family.parts, index), []).append(step)


def as_step(number: int | None, event: Json) -> ResponseEvent:
    kind = as_str(event.get("type"))
    family, _, action = kind.removeprefix("response.").rpartition(".")
    return ResponseEvent(number, kind, family, action, event)


def id_in(step: ResponseEvent) -> str:
    holds_item = step.type in (ADDED, DONE)
    return as_str(
        as_dict(step.json.get("item")).get("id") if holds_item else step.json.get("item_id")
    )


def streamed_items(steps: Iterable[ResponseEvent]) -> list[StreamedItem]:
    items: list[StreamedItem] = []
    known: dict[object, StreamedItem] = {}  # by id and index together, by each, and by type
    for step in steps:
        if step.type not in (ADDED, DONE) and step.family not in FAMILIES:
            continue
        sent = as_dict(step.json.get("item"))
        kinds = FAMILIES[step.family].item_types if step.family in FAMILIES else ()
        kinds = kinds or (as_str(sent.get("type")),)
        name, index = id_in(step), as_int(step.json.get("output_index"))
        keys: list[object] = [(name, index)] if name else []
        keys += [
            (key, value)
            for key, value in (("id", name), ("call", as_str(sent.get("call_id"))))
            if value
        ]
        keys += [] if index is None else [("index", index)]
        item = None if step.type == ADDED else next((known[k] for k in keys if k in known), None)
        if item is None and step.type != ADDED and index is None:
            alike = (known[kind] for kind in kinds if kind in known)
            item = next((other for other in alike if other.done is None), None)
        if item is None:
            if len(items) == MOST_ENTRIES:
                break
            items.append(item := StreamedItem(kinds[0]))
            known |= dict.fromkeys([*keys, item.type], item)
        item.add(step)
    return items
