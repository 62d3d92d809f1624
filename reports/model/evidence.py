"""Quotes one exchange for a report: its request, and its reply around the event at fault."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.body import Event
from llmconform.harness.rules.gateway.pairing import find_upstream
from llmconform.harness.rules.puppet.note import note_of
from llmconform.harness.rules.puppet.prompts import closest
from llmconform.harness.wording import plural
from llmconform.providers.core.exchange import Exchange, Request, encode_json
from llmconform.providers.core.jsonvalues import as_dict

# A report quotes enough to show the fault. The run folder has the rest.
LONGEST_QUOTE = 3000  # characters
LONGEST_EVENT = 400  # characters
SHORT_STREAM = 16  # events; a stream of no more is shown whole
NEIGHBOURS = 3  # events shown on each side of the first, the last and the offending one


class TimelineEvent(NamedTuple):
    number: int
    at_ms: float | None
    progress: float  # from 0 at the request to 1 at the last event
    text: str
    offending: bool
    left_out: int  # how many events between the previous one shown and this one


@dataclass
class Evidence:
    """One exchange, quoted for a report."""

    exchange: Exchange
    event: int | None = None  # the one at fault

    @cached_property
    def reply(self) -> Reply:
        return Reply(self.exchange)

    @property
    def request(self) -> str:
        return _request_text(self.exchange.request)

    @property
    def native_request(self) -> str | None:
        native = self.exchange.native
        return _request_text(native.request) if native else None

    @cached_property
    def upstream(self) -> "Evidence | None":
        """Returns the evidence of the same request behind a gateway, if it got there."""
        behind = find_upstream(self.reply)
        return Evidence(behind.exchange) if behind else None

    @property
    def puppet(self) -> dict[str, str]:
        """Returns what a puppet wrote beside what arrived, or what it saw, each by its title."""
        note = note_of(self.reply)
        if "prompt" in note:
            rendered = closest(note["rendered"], note["prompt"])
            sides = {"The model saw": note["prompt"], "The template writes": rendered}
        elif note.get("steered"):
            sides = {"The model was to write": note["script"]}
            sides |= {"It wrote": note["generated"]} if "generated" in note else {}
            sides |= {"The client got": self.summary}
        elif "script" in note:
            basis = ", as the server's log probabilities confirm" * ("generated" in note)
            sides = {f"The model wrote{basis}": note["script"], "The client got": self.summary}
        else:
            return {}
        return {title: _excerpt(text, LONGEST_QUOTE) for title, text in sides.items()}

    @property
    def status(self) -> str:
        exchange = self.exchange
        parts = [f"HTTP {exchange.status}" if exchange.status else "no reply"]
        media_type = self.reply.media_type
        if exchange.request.socket and exchange.status:  # whose status and type are our own
            is_error, media_type = exchange.status != 200, None
            parts = [f"WebSocket error {exchange.status}" if is_error else "WebSocket messages"]
        if pause := exchange.headers.get("retry-after"):
            parts.append(f"Retry-After: {pause}")
        parts += [media_type or "", exchange.failure.message if exchange.failure else ""]
        return _excerpt(", ".join(filter(None, parts)), LONGEST_EVENT)

    @property
    def body(self) -> str:
        return _excerpt(self.reply.body.decode(errors="backslashreplace"), LONGEST_QUOTE)

    @property
    def indented_body(self) -> str:
        """Returns a JSON body spaced in our own way, so that two servers' can be compared."""
        if self.reply.json is None:
            return self.body
        return _excerpt(json.dumps(self.reply.json, ensure_ascii=False, indent=2), LONGEST_QUOTE)

    @property
    def quoted_reply(self) -> str:
        """Returns a stream's events around the fault, with that one marked, or else the body."""
        lines = []
        for entry in self.timeline:
            lines += [f"[{plural(entry.left_out, 'more event')}]"] if entry.left_out else []
            lines.append(f"{'>' if entry.offending else ' '} {entry.number}: {entry.text}")
        return "\n".join(lines) or self.body

    @property
    def summary(self) -> str:
        """Returns a stream's content, however it was cut into events, and the event at fault."""
        reply, lines = self.reply, []
        for choice in reply.choices:
            said = {"reasoning": choice.reasoning, "text": choice.text, "refusal": choice.refusal}
            lines += [f"{name}: {_json(text)}" for name, text in said.items() if text]
            lines += [f"call: {call.name}({call.arguments})" for call in choice.calls]
            lines += [f"logprobs: {plural(len(choice.scores), 'token')}"] if choice.scores else []
            lines.append(f"finish: {_json(choice.finish_as_sent)}")
        lines += [f"usage: {_json(reply.usage.raw)}"] if reply.usage else []
        lines += [f"error: {reply.error}"] if reply.error else []
        lines += [f"\nevent {one.number}: {one.text}" for one in self.timeline if one.offending]
        return _excerpt("\n".join(_excerpt(line, LONGEST_EVENT) for line in lines), LONGEST_QUOTE)

    @cached_property
    def timeline(self) -> list[TimelineEvent]:
        events = self.reply.events
        anchors = [1, len(events), self.event or 1]
        shown: list[TimelineEvent] = []
        for event in events:
            near = any(abs(event.number - anchor) <= NEIGHBOURS for anchor in anchors)
            if near or len(events) <= SHORT_STREAM:
                offending, end = event.number == self.event, events[-1].at
                entry = TimelineEvent(
                    event.number,
                    at_ms=None if event.at is None else event.at * 1000,
                    progress=round(event.at / end, 3) if event.at and end else 0,
                    text=_event_text(event, events[0], whole=offending or event is events[0]),
                    offending=offending,
                    left_out=event.number - (shown[-1].number if shown else 0) - 1,
                )
                shown.append(entry)
        return shown


def _excerpt(text: str, length: int) -> str:
    """Returns both ends of a long text, since a fault is as often at the end as at the start."""
    if len(text) <= length + 50:
        return text
    half = length // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def _request_text(request: Request) -> str:
    if request.raw is None and request.params:  # one field on each line
        fields = [f"  {_json(name)}: {_json(value)}" for name, value in request.params.items()]
        body = "\n".join(["{", ",\n".join(fields), "}"])
    else:
        body = request.encode().decode(errors="backslashreplace")
    return _excerpt(f"{request.method} {request.path}\n{body}".strip(), LONGEST_QUOTE)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _event_text(event: Event, first: Event, *, whole: bool) -> str:
    name = "" if event.name == "message" else f"event: {_excerpt(event.name, 40)}\n"
    data = event.data if whole else _without_repeats(event, first)
    return name + _excerpt(data, LONGEST_QUOTE if whole else LONGEST_EVENT)


def _without_repeats(event: Event, first: Event) -> str:
    """Drops the id, model and so on where they repeat the first event's, so that changes show."""
    envelope = {k: v for k, v in as_dict(first.json).items() if isinstance(v, str | int | None)}
    fields = as_dict(event.json)
    own = {k: v for k, v in fields.items() if k not in envelope or envelope[k] != v}
    if len(own) == len(fields) or len(event.data) > LONGEST_QUOTE:
        return event.data
    return "{…, " + encode_json(own).decode()[1:] if own else "{…}"
