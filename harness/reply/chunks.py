"""The parts of a Chat reply as they were sent, for the rules about its wire format."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply.output import MOST_ENTRIES, Call, Choice, Delta, Kind
from llmconform.harness.results import Place
from llmconform.providers.core.jsonvalues import Json, as_dict, as_str

LONGEST_NAME = 2**10
OTHER_OUTPUT = {
    "tool_calls": Kind.CALL,
    "function_call": Kind.CALL,
    "refusal": Kind.REFUSAL,
    "audio": Kind.AUDIO,
}


class Piece(NamedTuple):
    """One entry of a `choices` array. A choice that is not streamed has just one."""

    event: int | None
    position: int
    raw: Json
    key: str  # `delta` or `message`
    output: Json  # what that key holds
    text: str
    reasoning: str

    def carries(self, key: str) -> bool:
        """Some servers send every field, with an object of empty values for those unused."""
        value = self.output.get(key)
        return any(value.values()) if isinstance(value, dict) else bool(value)

    def place(self, key: str) -> Place:
        return Place(self.event, f"choices[{self.position}].{key}")

    def output_place(self, key: str) -> Place:
        return self.place(f"{self.key}.{key}")

    def fragments(self) -> "list[Fragment]":
        entries = self.output.get("tool_calls")
        if not entries:
            if not self.carries("function_call"):
                return []
            return [_fragment(self, None, {"function": self.output["function_call"]})]
        entries = entries[:MOST_ENTRIES] if isinstance(entries, list) else [entries]
        return [_fragment(self, n, raw) for n, raw in enumerate(entries) if isinstance(raw, dict)]


class Fragment(NamedTuple):
    """One entry of a `tool_calls` array, or a legacy `function_call`."""

    piece: Piece
    position: int | None  # None in a legacy call
    raw: Json
    kind: str  # `function` or `custom`
    name: str
    arguments: str

    @property
    def place(self) -> Place:
        legacy = self.position is None
        return self.piece.output_place(
            "function_call" if legacy else f"tool_calls[{self.position}]"
        )

    def inner_place(self, key: str) -> Place:
        """The place of `name` or `arguments`."""
        return self.place.at(key if self.position is None else f"{self.kind}.{key}")


def _fragment(piece: Piece, position: int | None, raw: Json) -> Fragment:
    custom = raw.get("custom") and (raw.get("type") == "custom" or not raw.get("function"))
    kind = "custom" if custom else "function"
    inner = as_dict(raw.get(kind, raw))
    arguments = inner.get("input" if kind == "custom" else "arguments")
    if isinstance(arguments, dict):
        try:
            arguments = json.dumps(arguments)
        except RecursionError:
            arguments = show(arguments)
    return Fragment(piece, position, raw, kind, as_str(inner.get("name")), as_str(arguments))


@dataclass
class ChatCall(Call):
    fragments: list[Fragment] = field(default_factory=list, repr=False)

    @classmethod
    def opened_by(cls, head: Fragment) -> "ChatCall":
        return cls(
            custom=head.kind == "custom",
            legacy=head.position is None,
            blank_id=head.raw.get("id") == "",
            place=head.place,
            id_place=head.place.at("id"),
            name_place=head.inner_place("name"),
        )

    def add(self, fragment: Fragment) -> None:
        self.fragments.append(fragment)
        self.id = self.id or as_str(fragment.raw.get("id"))
        if fragment.name != self.name and len(self.name) < LONGEST_NAME:
            self.name += fragment.name
        self.arguments_place = fragment.inner_place("input" if self.custom else "arguments")
        self.deltas.append(Delta(Kind.CALL, fragment.arguments, self.arguments_place))

    def is_followed_by(self, fragment: Fragment) -> bool:
        """Whether `fragment` opens another call, going by everything but its index."""
        if not (fragment.name and self.name):
            return False
        other_id = as_str(fragment.raw.get("id")) not in ("", self.id)
        closed = self.fragments[-1].arguments.rstrip().endswith("}")
        if fragment.name != self.name:
            return other_id or closed
        if fragment.raw.get("id") and not other_id:
            return False
        return closed and (fragment.arguments.startswith("{") or other_id)


@dataclass
class ChatChoice(Choice):
    chat_calls: list[ChatCall] = field(default_factory=list, repr=False)  # the same as `calls`
    pieces: list[Piece] = field(default_factory=list, repr=False)
    finishes: list[Piece] = field(default_factory=list, repr=False)  # there should be one
    fragments: list[Fragment] = field(default_factory=list, repr=False)

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        if as_str(piece.raw.get("finish_reason")):
            self.finishes.append(piece)
        if piece.reasoning:
            self.deltas.append(
                Delta(Kind.REASONING, piece.reasoning, piece.output_place("content"))
            )
        if piece.text:
            self.deltas.append(Delta(Kind.TEXT, piece.text, piece.output_place("content")))
        for key in piece.output:
            if key in OTHER_OUTPUT and piece.carries(key):
                text = as_str(piece.output[key]) if key == "refusal" else ""
                self.deltas.append(Delta(OTHER_OUTPUT[key], text, piece.output_place(key)))
