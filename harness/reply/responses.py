"""Reads the Responses API, from one response or from a stream's events.

In a stream, what the deltas said counts first, then the item's closing event, and the final
response only for what was never streamed.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import ClassVar

from llmconform.harness.reply.body import Body, error_in
from llmconform.harness.reply.output import (
    MOST_ENTRIES,
    MOST_PIECES,
    Call,
    Choice,
    Delta,
    Kind,
    TokenScore,
    Usage,
)
from llmconform.harness.reply.reader import Reader
from llmconform.harness.reply.response_items import (
    CALL_TEXT,
    ItemCopy,
    ResponseEvent,
    StreamedItem,
    as_step,
    streamed_items,
)
from llmconform.harness.reply.stream import Event
from llmconform.harness.reply.types.responses import JUDGED_ITEMS, response_mismatches
from llmconform.harness.reply.types.shape import Mismatch
from llmconform.harness.results import Place
from llmconform.providers.core.exchange import Endpoint, encode_json
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str
from llmconform.providers.dialects.responses.tools import ClientTool, chat_name, client_tools

TERMINAL = ("response.completed", "response.incomplete", "response.failed")
PENDING = ("queued", "in_progress", "cancelled")
DELTA_KINDS = {
    "output_text": Kind.TEXT,
    "refusal": Kind.REFUSAL,
    "reasoning_text": Kind.REASONING,
    "reasoning_summary_text": Kind.REASONING,
}
COUNTS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
PARTS = {
    "prompt_tokens_details.cached_tokens": "input_tokens_details.cached_tokens",
    "completion_tokens_details.reasoning_tokens": "output_tokens_details.reasoning_tokens",
}


class ResponsesReader(Reader):
    counts_cut_output = False
    terms: ClassVar[dict[str, str]] = {
        "finish_reason": "status",
        "length": "incomplete",
        "stop": "completed",
        "tool_calls": "completed",
        "max_tokens": "max_output_tokens",
        **COUNTS,
        **PARTS,
    }

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        pending = self.may_be_pending and self.response.json.get("status") in PENDING
        self.generates = not pending and body.endpoint is not Endpoint.RESPONSE_TOKENS
        self.converses = self.generates and body.endpoint is Endpoint.RESPONSES

    @property
    def may_be_pending(self) -> bool:
        request = self.body.request
        return request.method == "GET" or request.params.get("background") is True

    @cached_property
    def tools(self) -> dict[str, ClientTool]:
        """With those that the server found for itself, or that a stored prompt brought."""
        found = {
            "tools": self.response.json.get("tools"),
            "input": self.response.json.get("output"),
        }
        return client_tools(found) | client_tools(self.body.request.params)

    @cached_property
    def steps(self) -> list[ResponseEvent]:
        events = islice(self.body.bodies, MOST_PIECES if self.body.streamed else 0)
        return [as_step(number, event) for number, event in events]

    @cached_property
    def terminal(self) -> ResponseEvent | None:
        return next((step for step in self.steps if step.type in TERMINAL), None)

    @cached_property
    def response(self) -> ItemCopy:
        """The whole of a plain reply, or what ends a stream. Empty if there is none."""
        if self.terminal:
            final = as_dict(self.terminal.json.get("response"))
            return ItemCopy(final, self.terminal.place("response"))
        return ItemCopy(as_dict(self.body.json), Place())

    @cached_property
    def output(self) -> list[ItemCopy]:
        items = islice(as_list(self.response.json.get("output")), MOST_ENTRIES)
        place = self.response.place
        return [ItemCopy(as_dict(item), place.at(f"output[{at}]")) for at, item in enumerate(items)]

    @cached_property
    def streamed_items(self) -> list[StreamedItem]:
        return streamed_items(self.steps)

    @cached_property
    def items(self) -> list[ItemCopy]:
        """Each item in its last state: from the final response, or else from its own events."""
        return self.output or [item.copies[-1] for item in self.streamed_items if item.copies]

    def choices(self) -> list[Choice]:
        if not (self.generates and (self.streamed_items or "output" in self.response.json)):
            return []
        choice = Choice(0)
        for item in self.streamed_items:
            self._add(choice, item.type, item.copies, list(_streamed_deltas(item)))
        kinds = {item.type for item in self.streamed_items}
        for copy in self.output:
            if (kind := as_str(copy.json.get("type"))) not in kinds:
                self._add(choice, kind, [copy], [])
        choice.deltas.sort(key=lambda delta: delta.place.event or 0)
        choice.scores = list(self._scores()) or None
        place = self.response.place
        choice.calls_place = choice.logprobs_place = place.at("output")
        choice.text_place = next((d.place for d in choice.deltas_of(Kind.TEXT)), place.at("output"))
        choice.finish_place = place.at("status")
        choice.finish_as_sent = as_str(self.response.json.get("status")) or None
        choice.finish_reason = self._finish_reason(choice)
        return [choice]

    def _add(self, choice: Choice, kind: str, copies: list[ItemCopy], deltas: list[Delta]) -> None:
        if copies and not deltas:
            deltas = list(whole_deltas(copies[-1]))
        if copies and kind not in JUDGED_ITEMS:  # the work of some other tool is output too
            choice.deltas.append(Delta(Kind.CALL, "", copies[0].place))
        if kind not in CALL_TEXT:
            choice.deltas += (delta for delta in deltas if delta.kind is not Kind.CALL)
            return
        deltas = [delta for delta in deltas if delta.kind is Kind.CALL]
        sent, place = copies[-1] if copies else ItemCopy({}, deltas[0].place if deltas else Place())
        sent = (copies[0].json if copies else {}) | {key: v for key, v in sent.items() if v}
        call = Call(
            id=as_str(sent.get("call_id")),
            name=chat_name(self.tools, sent),
            deltas=deltas,
            custom=kind == "custom_tool_call",
            blank_id=sent.get("call_id") == "",
            place=place,
            id_place=place.at("call_id"),
            name_place=place.at("name"),
            arguments_place=place.at(CALL_TEXT[kind]),
        )
        choice.calls.append(call)
        choice.deltas += [Delta(Kind.CALL, "", copies[0].place if copies else place), *deltas]

    def _finish_reason(self, choice: Choice) -> str | None:
        response = self.response.json
        statuses = (response.get("status"), self.terminal and self.terminal.action)
        if "incomplete" in statuses:
            reason = as_dict(response.get("incomplete_details")).get("reason")
            return "content_filter" if reason == "content_filter" else "length"
        if "completed" in statuses:
            return "tool_calls" if choice.calls else "stop"
        return None

    def _scores(self) -> Iterator[TokenScore]:
        """The finished parts' entries have `bytes`, which those of deltas need not."""
        holders = [pair for item in self.items for pair in parts_of(item, "content")]
        if not any(part.get("logprobs") for part, _ in holders):
            deltas = (s for s in self.steps if s.type == "response.output_text.delta")
            holders = [ItemCopy(step.json, Place(step.number)) for step in deltas]
        for holder, place in holders:
            for at, entry in enumerate(as_list(holder.get("logprobs"))):
                yield TokenScore(as_dict(entry), place.at(f"logprobs[{at}]"))

    def usage(self) -> Usage | None:
        """Under Chat's names too, which some servers keep."""
        if not (counts := as_dict(self.response.json.get("usage"))):
            return None
        prompt, completion = (
            as_int(counts.get(own, counts.get(chat))) for chat, own in COUNTS.items()
        )
        parts = {}
        for chat, own in PARTS.items():
            details, name = own.split(".")
            if (count := as_int(as_dict(counts.get(details)).get(name))) is not None:
                parts[chat] = count
        total, place = as_int(counts.get("total_tokens")), self.response.place.at("usage")
        return Usage(prompt, completion, total, parts, counts, place)

    def reply_id(self) -> str | None:
        opening = (as_dict(step.json.get("response")) for step in self.steps[:1])
        return next(
            filter(None, (as_str(r.get("id")) for r in (self.response.json, *opening))), None
        )

    def mismatches(self) -> list[Mismatch]:
        counts = self.body.endpoint is Endpoint.RESPONSE_TOKENS
        return [] if counts else response_mismatches(self.body.bodies)

    def hides_output(self, mismatch: Mismatch) -> bool:
        return mismatch.field in ("type", "output", "output.content", "output.type", "delta")

    def ended(self) -> bool:
        return self.terminal is not None

    def native_turn(self) -> list[Json]:
        return [item.json for item in self.items]

    def error_event(self) -> Event | None:
        failures = ("error", "response.failed")
        typed = (e for e in self.body.events if as_dict(e.json).get("type") in failures)
        return super().error_event() or next(typed, None)

    def error(self, event: Event | None) -> str | None:
        sent = as_dict(event.json) if event else {}
        if sent.get("type") == "response.failed":
            return error_in(sent.get("response")) or "the response failed"
        if not event and self.body.successful and self.response.json.get("status") == "failed":
            return error_in(self.response.json) or "the response failed"
        return super().error(event)


def parts_of(item: ItemCopy, parts: str) -> list[ItemCopy]:
    """Those of an item's `content` or `summary`."""
    listed = enumerate(islice(as_list(item.json.get(parts)), MOST_ENTRIES))
    return [ItemCopy(as_dict(part), item.place.at(f"{parts}[{at}]")) for at, part in listed]


def text_of(part: Json) -> str:
    return as_str(part.get("refusal" if part.get("type") == "refusal" else "text"))


def whole_deltas(item: ItemCopy) -> Iterator[Delta]:
    """What an item holds, one delta for each part that is not empty."""
    kind = as_str(item.json.get("type"))
    if key := CALL_TEXT.get(kind):
        given = item.json.get(key)
        text = encode_json(given).decode() if isinstance(given, dict) else as_str(given)
        if text:
            yield Delta(Kind.CALL, text, item.place.at(key))
    elif kind in ("message", "reasoning"):
        for part in (*parts_of(item, "content"), *parts_of(item, "summary")):
            if text := text_of(part.json):
                yield Delta(_kind_of(part.json, kind), text, part.place)


def _kind_of(part: Json, item_type: str) -> Kind:
    if item_type == "reasoning" or part.get("type") == "reasoning_text":
        return Kind.REASONING
    return Kind.REFUSAL if part.get("type") == "refusal" else Kind.TEXT


def _streamed_deltas(item: StreamedItem) -> Iterator[Delta]:
    """Nothing if no delta came, since the closing event then says all."""
    if not any(step.action == "delta" for step in item.steps):
        return
    if item.added:
        yield from whole_deltas(item.added)
    for step in item.steps:
        if step.action == "delta" and (text := as_str(step.json.get("delta"))):
            yield Delta(DELTA_KINDS.get(step.family, Kind.CALL), text, step.place("delta"))
        elif step.action == "added" and (text := text_of(part := as_dict(step.json.get("part")))):
            yield Delta(_kind_of(part, item.type), text, step.place("part"))
