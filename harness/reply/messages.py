"""Reads the Messages API, from one body or from a stream's events.

The reading is what the server meant: a delta counts as the kind that it says it is, whichever
block it was sent to, and one that comes before any start makes a block of its own.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import ClassVar, NamedTuple

from llmconform.harness.reply.output import (
    MOST_ENTRIES,
    MOST_PIECES,
    Call,
    Choice,
    Delta,
    Kind,
    Usage,
)
from llmconform.harness.reply.reader import Reader
from llmconform.harness.reply.types.messages import count_mismatches, message_mismatches
from llmconform.harness.reply.types.shape import Mismatch
from llmconform.harness.results import Place
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str, parse_json
from llmconform.providers.dialects.messages.to_chat import as_arguments
from llmconform.providers.dialects.messages.writer import DELTAS, STOP_REASONS

FINISH_REASONS = {
    **{theirs: chat for chat, theirs in STOP_REASONS.items()},
    "stop_sequence": "stop",
    "model_context_window_exceeded": "length",
}
KINDS = {"text": Kind.TEXT, "thinking": Kind.REASONING, "tool_use": Kind.CALL}
BLOCK_OF_DELTA = {delta: block for block, (delta, _) in DELTAS.items()}
BLOCK_EVENTS = ("content_block_start", "content_block_delta", "content_block_stop")
CACHE_COUNTS = ("cache_creation_input_tokens", "cache_read_input_tokens")


class Step(NamedTuple):
    """One event of a stream."""

    number: int
    kind: str
    body: Json

    @property
    def delta(self) -> Json:
        return as_dict(self.body.get("delta"))


@dataclass
class Block:
    head: Json  # as it started or, in a plain reply, the whole of it
    place: Place
    steps: list[Step] = field(default_factory=list)

    @cached_property
    def kind(self) -> str:
        """Going by its deltas, if it never started."""
        implied = (BLOCK_OF_DELTA.get(as_str(step.delta.get("type"))) for step in self.steps)
        return as_str(self.head.get("type")) or next(filter(None, implied), "")

    @property
    def by_code(self) -> bool:
        """Whether it is a call that the server's own code execution made, and not the model."""
        return as_dict(self.head.get("caller")).get("type") not in (None, "direct")

    def deltas(self, kind: str) -> list[Step]:
        return [step for step in self.steps if step.delta.get("type") == kind]

    def joined(self, delta_kind: str, key: str) -> str:
        return "".join(as_str(step.delta.get(key)) for step in self.deltas(delta_kind))

    @cached_property
    def whole(self) -> Json:
        """As an accumulator would leave it."""
        block = self.head | {"type": self.kind}
        if self.kind in ("text", "thinking"):
            block[self.kind] = as_str(block.get(self.kind)) + self.joined(*DELTAS[self.kind])
        if signatures := self.deltas("signature_delta"):
            block["signature"] = signatures[-1].delta.get("signature")
        if fragments := self.joined(*DELTAS["tool_use"]):
            block["input"] = as_dict(parse_json(fragments))
        return block


class MessagesReader(Reader):
    terms: ClassVar = {
        **STOP_REASONS,
        "finish_reason": "stop_reason",
        "required": "any",
        "parallel_tool_calls=false": "disable_parallel_tool_use",
        'reasoning_effort "none"': 'thinking "disabled"',
        "prompt_tokens": "input_tokens",
        "completion_tokens": "output_tokens",
        "prompt_tokens_details.cached_tokens": "cache_read_input_tokens",
        "completion_tokens_details.reasoning_tokens": "output_tokens_details.thinking_tokens",
    }

    @cached_property
    def steps(self) -> list[Step]:
        """An event goes by the type in its data, or else by its name."""
        events = islice(self.body.events, MOST_PIECES)
        return [
            Step(event.number, as_str(event.json.get("type")) or event.name, event.json)
            for event in events
            if isinstance(event.json, dict)
        ]

    def steps_of(self, kind: str) -> list[Step]:
        return [step for step in self.steps if step.kind == kind]

    @cached_property
    def opening(self) -> tuple[Json, Place]:
        """The message of a plain reply, or the one that started a stream."""
        for step in self.steps_of("message_start"):
            return as_dict(step.body.get("message")), Place(step.number, "message")
        return as_dict(self.body.json), Place()

    @cached_property
    def ending(self) -> tuple[Json, Place]:
        """The object that holds the stop reason, or should."""
        deltas = self.steps_of("message_delta")
        for step in reversed([s for s in deltas if s.delta.get("stop_reason")] or deltas):
            return step.delta, Place(step.number, "delta")
        return self.opening

    @cached_property
    def blocks(self) -> list[Block]:
        message, place = self.opening
        content = message.get("content")
        given = [{"type": "text", "text": content}] if as_str(content) else as_list(content)
        blocks = [
            Block(as_dict(block), place.at(f"content[{at}]"))
            for at, block in enumerate(given[:MOST_ENTRIES])
        ]
        by_index: dict[int | None, Block] = {}
        for step in self.steps:
            if step.kind not in BLOCK_EVENTS:
                continue
            index, starts = as_int(step.body.get("index")), step.kind == "content_block_start"
            if index is None and blocks and not starts:
                by_index[index] = blocks[-1]
            if starts or index not in by_index:
                if len(blocks) >= MOST_ENTRIES:
                    break
                head = as_dict(step.body.get("content_block"))
                by_index[index] = Block(head, Place(step.number, "content_block"))
                blocks.append(by_index[index])
            by_index[index].steps.append(step)
        return blocks

    def choices(self) -> list[Choice]:
        (message, _), (ending, end) = self.opening, self.ending
        if not (self.blocks or "content" in message or self.steps_of("message_delta")):
            return []
        choice = Choice(0, finish_place=end.at("stop_reason"))
        if reason := as_str(ending.get("stop_reason")):
            choice.finish_reason, choice.finish_as_sent = FINISH_REASONS.get(reason, reason), reason
            choice.interrupted = reason in ("pause_turn", "schema_enforcement_failed")
        for block in self.blocks:
            deltas = _deltas(block)
            choice.deltas += deltas
            if block.kind == "tool_use":
                fragments = [delta for delta in deltas if delta.kind is Kind.CALL][1:]
                cut = block is self.blocks[-1] and choice.finish_reason == "length"
                choice.calls.append(_call(block, fragments, cut=cut))
        choice.deltas.sort(key=lambda delta: delta.place.event or 0)
        choice.calls_place = end if self.body.streamed else Place(path="content")
        texts = choice.deltas_of(Kind.TEXT)
        choice.text_place = texts[0].place if texts else choice.calls_place
        return [choice]

    def usage(self) -> Usage | None:
        """A stream's later counts are totals, which replace the earlier."""
        message, place = self.opening
        counts, place = dict(as_dict(message.get("usage"))), place.at("usage")
        if self.body.streamed:
            counts.pop("output_tokens", None)  # only what had been made by then
        for step in self.steps_of("message_delta"):
            if later := as_dict(step.body.get("usage")):
                counts |= {name: count for name, count in later.items() if count is not None}
                place = Place(step.number, "usage")
        # No model runs for a call that Anthropic's code execution makes.
        if not counts or (not prompt_total(counts) and any(b.by_code for b in self.blocks)):
            return None
        thought = as_dict(counts.get("output_tokens_details")).get("thinking_tokens")
        named = {
            "prompt_tokens_details.cached_tokens": counts.get("cache_read_input_tokens"),
            "completion_tokens_details.reasoning_tokens": thought,
        }
        parts = {path: count for path, count in named.items() if type(count) is int}
        spent = as_int(counts.get("output_tokens"))
        return Usage(prompt_total(counts), spent, None, parts, counts, place)

    def reply_id(self) -> str | None:
        return as_str(self.opening[0].get("id")) if self.opening[0] else None

    def mismatches(self) -> list[Mismatch]:
        return message_mismatches(self.body.bodies)

    def hides_output(self, mismatch: Mismatch) -> bool:
        return mismatch.field in ("content", "content_block", "delta.text", "delta.partial_json")

    def ended(self) -> bool:
        """With `message_stop`, or with a stop reason."""
        return bool(self.steps_of("message_stop") or self.ending[0].get("stop_reason"))

    def native_turn(self) -> list[Json]:
        """Chat can say text and calls, and nothing else."""
        if all(block.kind in ("text", "tool_use") for block in self.blocks):
            return []
        wholes = (block.whole for block in self.blocks)
        return [block for block in wholes if block["type"] != "text" or block["text"].strip()]


class TokenCountReader(MessagesReader):
    generates = converses = False

    def choices(self) -> list[Choice]:
        return []

    def mismatches(self) -> list[Mismatch]:
        return count_mismatches(self.body.bodies)


def prompt_total(counts: Json) -> int | None:
    fresh = as_int(counts.get("input_tokens"))
    cached = sum(as_int(counts.get(name)) or 0 for name in CACHE_COUNTS)
    return None if fresh is None else fresh + cached


def _deltas(block: Block) -> list[Delta]:
    """A call's first is its name. The input of a tool that the server runs is not output."""
    deltas = []
    if block.kind == "tool_use":
        deltas.append(Delta(Kind.CALL, as_str(block.head.get("name")), block.place))
    elif block.kind in KINDS and (text := as_str(block.head.get(block.kind))):
        deltas.append(Delta(KINDS[block.kind], text, block.place.at(block.kind)))
    for step in block.steps:
        kind = BLOCK_OF_DELTA.get(as_str(step.delta.get("type")))
        if kind and (kind != "tool_use" or block.kind == kind):
            key = DELTAS[kind][1]
            if text := as_str(step.delta.get(key)):
                deltas.append(Delta(KINDS[kind], text, Place(step.number, f"delta.{key}")))
    return deltas


def _call(block: Block, fragments: list[Delta], *, cut: bool) -> Call:
    head, place = block.head, block.place
    if not fragments:
        given = head.get("input")
        text = given if isinstance(given, str) else as_arguments({} if given is None else given)
        # Input that the limit cut comes as an object all the same, which the model never closed.
        fragments = [Delta(Kind.CALL, text.removesuffix("}") if cut else text, place.at("input"))]
    return Call(
        id=as_str(head.get("id")),
        name=as_str(head.get("name")),
        deltas=fragments,
        blank_id=head.get("id") == "",
        place=place,
        id_place=place.at("id"),
        name_place=place.at("name"),
        arguments_place=fragments[-1].place,
    )
