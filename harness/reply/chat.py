"""Reads Chat Completions, from one body or from a stream's chunks.

The reading is what the server meant, even where it slipped: a repeated name counts once, and a
fragment with no index continues the latest call. The pieces are kept, so that rules see the slips.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice

from llmconform.harness.reply.chunks import ChatCall, ChatChoice, Fragment, Piece
from llmconform.harness.reply.output import (
    MOST_ENTRIES,
    MOST_PIECES,
    Choice,
    Kind,
    TokenScore,
    Usage,
)
from llmconform.harness.reply.reader import Reader
from llmconform.harness.reply.types.chat import chat_mismatches
from llmconform.harness.reply.types.shape import Mismatch
from llmconform.harness.results import Place
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str


class ChatReader(Reader):
    def choices(self) -> list[Choice]:
        return list(self.chat_choices)

    @cached_property
    def chat_choices(self) -> list[ChatChoice]:
        """In order of index."""
        asked = self.body.asked
        # Chunks that were to hold one choice do, even where a server counts chunks in `index`.
        lone = bool(asked.params) and asked.choice_count == 1
        choices: dict[tuple[int, int], ChatChoice] = {}
        entries = (
            (event, position, raw)
            for event, body in self.body.bodies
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
                choices[slot] = ChatChoice(slot[0])
            choices[slot].add(self.piece(event, position, raw))
        return [self._summed_up(choices[slot]) for slot in sorted(choices)]

    def piece(self, event: int | None, position: int, raw: Json) -> Piece:
        key = "delta" if self.body.streamed else "message"
        output = as_dict(raw[key] if key in raw else raw.get("message") or raw.get("delta"))
        content = output.get("content")
        reasoning = as_str(output.get("reasoning_content") or output.get("reasoning"))
        if isinstance(content, list):
            reasoning += "".join(_text_of(as_dict(part).get("thinking")) for part in content)
        return Piece(event, position, raw, key, output, _text_of(content), reasoning)

    def scores(self, piece: Piece) -> Iterator[TokenScore]:
        given = as_list(as_dict(piece.raw.get("logprobs")).get("content"))
        for position, entry in enumerate(entry for entry in given if isinstance(entry, dict)):
            yield TokenScore(entry, piece.place(f"logprobs.content[{position}]"))

    def _summed_up(self, choice: ChatChoice) -> ChatChoice:
        pieces = choice.pieces
        if choice.deltas_of(Kind.CALL):
            fragments = chain.from_iterable(piece.fragments() for piece in pieces)
            choice.fragments = list(islice(fragments, MOST_PIECES))
            choice.chat_calls = _calls(choice.fragments)
            choice.calls = list(choice.chat_calls)
        if scored := [piece for piece in pieces if piece.raw.get("logprobs") is not None]:
            choice.scores = [score for piece in scored for score in self.scores(piece)]
        if choice.finishes:
            choice.finish_reason = choice.finish_as_sent = choice.finishes[-1].raw["finish_reason"]
        choice.text_place = next((p for p in pieces if p.text), pieces[0]).output_place("content")
        choice.calls_place = pieces[-1].output_place("tool_calls")
        choice.finish_place = (choice.finishes or pieces)[-1].place("finish_reason")
        choice.logprobs_place = pieces[-1].place("logprobs")
        return choice

    def usage(self) -> Usage | None:
        """The last that was sent."""
        for number, body in reversed(self.body.bodies):
            if counts := as_dict(body.get("usage")):
                return _usage(counts, Place(number, "usage"))
            if counts := as_dict(as_dict(body.get("x_groq")).get("usage")):
                return _usage(counts, Place(number, "x_groq.usage"))
        return None

    def reply_id(self) -> str | None:
        return next((as_str(body.get("id")) for _, body in self.body.bodies), None)

    def mismatches(self) -> list[Mismatch]:
        return chat_mismatches(self.body.request, self.body.bodies)

    def hides_output(self, mismatch: Mismatch) -> bool:
        return mismatch.field in ("choices.message", "choices.delta", "choices.text")

    def ended(self) -> bool:
        """With `[DONE]`, or with a finish reason for every choice."""
        finished = self.chat_choices and all(choice.finishes for choice in self.chat_choices)
        return bool(finished) or any(event.done for event in self.body.events)


class ListReader(ChatReader):
    """Embeddings, models and unknown paths, which share Chat's usage and errors."""

    generates = converses = False


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(as_str(as_dict(part).get("text", part)) for part in content)
    return as_str(content)


def _calls(fragments: list[Fragment]) -> list[ChatCall]:
    calls: list[ChatCall] = []
    by_index: dict[int | None, ChatCall] = {}
    for fragment in fragments:
        index = as_int(fragment.raw.get("index"))
        call = by_index.get(index)
        if call is None and calls and not (fragment.name or fragment.raw.get("id")):
            call = calls[-1]
        if call is None or fragment.piece.event is None or call.is_followed_by(fragment):
            if len(calls) == MOST_ENTRIES:
                break
            calls.append(call := ChatCall.opened_by(fragment))
        by_index[index] = call
        call.add(fragment)
    return calls


def _usage(counts: Json, place: Place) -> Usage:
    parts = {
        f"{details}.{name}": count
        for details in ("prompt_tokens_details", "completion_tokens_details")
        for name, count in as_dict(counts.get(details)).items()
        if as_int(count) is not None
    }
    return Usage(
        prompt_tokens=as_int(counts.get("prompt_tokens")),
        completion_tokens=as_int(counts.get("completion_tokens")),
        total_tokens=as_int(counts.get("total_tokens")),
        parts=parts,
        raw=counts,
        place=place,
    )


def chat_choices(reader: Reader) -> list[ChatChoice]:
    """With the pieces in which they were sent, for what knows Chat's wire format."""
    return reader.chat_choices if isinstance(reader, ChatReader) else []


def chat_calls(reader: Reader) -> Iterator[ChatCall]:
    return (call for choice in chat_choices(reader) for call in choice.chat_calls)
