"""Reassembles choices and their tool calls, from one body or from a stream's chunks.

The reading is what the server meant, even where it slipped: a repeated name counts once, and a
fragment with no index continues the latest call. The pieces are kept, so that rules see the slips.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.results import Place
from llmconform.providers.jsonvalues import (
    Json,
    as_dict,
    as_float,
    as_int,
    as_list,
    as_str,
    parse_json,
)

OTHER_OUTPUT = ("tool_calls", "function_call", "refusal", "audio")
# Far beyond any real reply; these only bound the work that a hostile one can cause.
LONGEST_NAME, MOST_ENTRIES, MOST_PIECES = 2**10, 2**15, 2**20


class Piece(NamedTuple):
    """One entry of a `choices` array. A choice that is not streamed has just one."""

    event: int | None
    position: int
    raw: Json
    key: str  # `delta` or `message`; empty in legacy completions
    output: Json  # what that key holds
    text: str
    reasoning: str

    @property
    def answers(self) -> bool:
        """True when it carries any output other than reasoning."""
        return bool(self.text) or any(map(self.carries, OTHER_OUTPUT))

    def carries(self, key: str) -> bool:
        """Some servers send every field, with an object of empty values for those unused."""
        value = self.output.get(key)
        return any(value.values()) if isinstance(value, dict) else bool(value)

    def place(self, key: str) -> Place:
        return Place(self.event, f"choices[{self.position}].{key}")

    def output_place(self, key: str) -> Place:
        return self.place(f"{self.key}.{key}" if self.key else "text")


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


@dataclass
class Call:
    fragments: list[Fragment] = field(default_factory=list, repr=False)
    id: str = ""
    name: str = ""

    @cached_property
    def arguments(self) -> str:
        """Or the input, for a custom tool."""
        return "".join(fragment.arguments for fragment in self.fragments)

    @cached_property
    def parsed(self) -> Any:
        return parse_json(self.arguments)

    @property
    def legacy(self) -> bool:
        return self.fragments[0].position is None

    @property
    def custom(self) -> bool:
        return self.fragments[0].kind == "custom"

    @property
    def arguments_place(self) -> Place:
        return self.fragments[-1].inner_place("input" if self.custom else "arguments")

    def add(self, fragment: Fragment) -> None:
        self.fragments.append(fragment)
        self.id = self.id or as_str(fragment.raw.get("id"))
        if fragment.name != self.name and len(self.name) < LONGEST_NAME:
            self.name += fragment.name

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
class Choice:
    index: int
    pieces: list[Piece] = field(default_factory=list, repr=False)

    @cached_property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @cached_property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    @cached_property
    def refusal(self) -> str:
        return "".join(as_str(piece.output.get("refusal")) for piece in self.pieces)

    @cached_property
    def has_audio(self) -> bool:
        return any(piece.carries("audio") for piece in self.pieces)

    @cached_property
    def finishes(self) -> list[Piece]:
        """The pieces that name a finish reason; there should be one."""
        return [piece for piece in self.pieces if as_str(piece.raw.get("finish_reason"))]

    @property
    def finish_reason(self) -> str | None:
        return self.finishes[-1].raw["finish_reason"] if self.finishes else None

    @property
    def finish_place(self) -> Place:
        return (self.finishes or self.pieces)[-1].place("finish_reason")

    @property
    def text_place(self) -> Place:
        first = next((piece for piece in self.pieces if piece.text), self.pieces[0])
        return first.output_place("content")

    @cached_property
    def fragments(self) -> list[Fragment]:
        return list(islice(chain.from_iterable(map(_fragments, self.pieces)), MOST_PIECES))

    @cached_property
    def calls(self) -> list[Call]:
        calls: list[Call] = []
        by_index: dict[int | None, Call] = {}
        for fragment in self.fragments:
            index = as_int(fragment.raw.get("index"))
            call = by_index.get(index)
            if call is None and calls and not (fragment.name or fragment.raw.get("id")):
                call = calls[-1]
            if call is None or fragment.piece.event is None or call.is_followed_by(fragment):
                if len(calls) == MOST_ENTRIES:
                    break
                calls.append(call := Call())
            by_index[index] = call
            call.add(fragment)
        return calls

    @cached_property
    def logprobs(self) -> list[Json] | None:
        """The text's entries, in the chat format even for legacy completions."""
        given = [piece for piece in self.pieces if piece.raw.get("logprobs") is not None]
        return [entry for piece in given for entry in logprob_entries(piece)] if given else None


def assemble(bodies: Iterable[tuple[int | None, Json]], key: str, *, lone: bool) -> list[Choice]:
    """The choices in order of index. `key` is where their output should be.

    Chunks that were to hold a `lone` choice do, even where a server counts chunks in `index`.
    """
    choices: dict[tuple[int, int], Choice] = {}
    entries = (
        (event, position, raw)
        for event, body in bodies
        for position, raw in enumerate(as_list(body.get("choices")))
        if isinstance(raw, dict)
    )
    for event, position, raw in islice(entries, MOST_PIECES):
        index = as_int(raw.get("index"))
        # Within one body each entry is a choice of its own, whatever index it claims.
        slot = (position if index is None else index, position if event is None else 0)
        if lone and event and choices:
            slot = next(iter(choices))
        if slot not in choices:
            if len(choices) == MOST_ENTRIES:
                break
            choices[slot] = Choice(slot[0])
        choices[slot].pieces.append(_piece(event, position, raw, key))
    return [choices[slot] for slot in sorted(choices)]


def _piece(event: int | None, position: int, raw: Json, key: str) -> Piece:
    if not key:
        return Piece(event, position, raw, key, {}, as_str(raw.get("text")), "")
    output = as_dict(raw[key] if key in raw else raw.get("message") or raw.get("delta"))
    content = output.get("content")
    reasoning = as_str(output.get("reasoning_content") or output.get("reasoning"))
    if isinstance(content, list):
        parts = [as_dict(part) for part in content]
        reasoning += "".join(_text_of(part.get("thinking")) for part in parts)
    return Piece(event, position, raw, key, output, _text_of(content), reasoning)


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(as_str(as_dict(part).get("text", part)) for part in content)
    return as_str(content)


def _fragments(piece: Piece) -> list[Fragment]:
    entries = piece.output.get("tool_calls")
    if not entries:
        if not piece.carries("function_call"):
            return []
        return [_fragment(piece, None, {"function": piece.output["function_call"]})]
    entries = entries[:MOST_ENTRIES] if isinstance(entries, list) else [entries]
    return [_fragment(piece, n, raw) for n, raw in enumerate(entries) if isinstance(raw, dict)]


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


def logprob_entries(piece: Piece) -> list[Json]:
    logprobs = as_dict(piece.raw.get("logprobs"))
    if piece.key:
        return [entry for entry in as_list(logprobs.get("content")) if isinstance(entry, dict)]
    tokens = as_list(logprobs.get("tokens"))
    tops = as_list(logprobs.get("top_logprobs")) or [None] * len(tokens)
    return [
        {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": _ranked(as_dict(top))}
        for token, logprob, top in zip(
            tokens, as_list(logprobs.get("token_logprobs")), tops, strict=False
        )
    ]


def _ranked(top: Json) -> list[Json]:
    order = sorted(top, key=lambda token: as_float(top[token]) or 0, reverse=True)
    return [{"token": token, "logprob": top[token], "bytes": None} for token in order]
