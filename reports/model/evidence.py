"""The evidence for a finding: its request, and its reply as a timeline."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.body import Event
from llmconform.harness.rules.gateway.pairing import find_upstream
from llmconform.harness.wording import plural
from llmconform.providers.core.exchange import Exchange, Request, encode_json
from llmconform.providers.core.jsonvalues import as_dict

# A report quotes enough to show the fault. The run folder has the rest.
LONGEST_QUOTE = 3000
LONGEST_EVENT = 400
SHORT_STREAM = 16
NEIGHBOURS = 3


class Moment(NamedTuple):
    """One event of a timeline."""

    number: int
    at_ms: float | None
    progress: float  # from 0 at the request to 1 at the last event
    text: str
    offending: bool
    left_out: int  # how many events between the previous moment and this one


@dataclass
class Evidence:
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
        """The same request behind a gateway, if it got there."""
        behind = find_upstream(self.reply)
        return Evidence(behind.exchange) if behind else None

    @property
    def status(self) -> str:
        exchange = self.exchange
        parts = [f"HTTP {exchange.status}" if exchange.status else "no reply"]
        if pause := exchange.headers.get("retry-after"):
            parts.append(f"Retry-After: {pause}")
        parts += [self.reply.media_type or "", exchange.failure.message if exchange.failure else ""]
        return excerpt(", ".join(filter(None, parts)), LONGEST_EVENT)

    @property
    def body(self) -> str:
        return excerpt(self.reply.body.decode(errors="backslashreplace"), LONGEST_QUOTE)

    @property
    def quoted_reply(self) -> str:
        """A stream's events around the fault, with that one marked, or else the body."""
        lines = []
        for moment in self.timeline:
            lines += [f"[{plural(moment.left_out, 'more event')}]"] if moment.left_out else []
            lines.append(f"{'>' if moment.offending else ' '} {moment.number}: {moment.text}")
        return "\n".join(lines) or self.body

    @property
    def gist(self) -> str:
        """What a stream adds up to, however it was cut into events, and the event at fault."""
        reply, lines = self.reply, []
        for choice in reply.choices:
            said = {"reasoning": choice.reasoning, "text": choice.text, "refusal": choice.refusal}
            lines += [f"{name}: {_json(text)}" for name, text in said.items() if text]
            lines += [f"call: {call.name}({call.arguments})" for call in choice.calls]
            lines += [f"logprobs: {plural(len(choice.scores), 'token')}"] if choice.scores else []
            lines.append(f"finish: {_json(choice.finish_as_sent)}")
        lines += [f"usage: {_json(reply.usage.raw)}"] if reply.usage else []
        lines += [f"error: {reply.error}"] if reply.error else []
        lines += [f"\nevent {m.number}: {m.text}" for m in self.timeline if m.offending]
        return excerpt("\n".join(excerpt(line, LONGEST_EVENT) for line in lines), LONGEST_QUOTE)

    @cached_property
    def timeline(self) -> list[Moment]:
        return list(_moments(self.reply.events, self.event))


def excerpt(text: str, length: int) -> str:
    """Both ends, since a fault is as often in the last bytes as in the first."""
    if len(text) <= length + 50:
        return text
    half = length // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def _request_text(request: Request) -> str:
    if request.raw is None and request.params:  # a field a line
        fields = [f"  {_json(name)}: {_json(value)}" for name, value in request.params.items()]
        body = "\n".join(["{", ",\n".join(fields), "}"])
    else:
        body = request.encode().decode(errors="backslashreplace")
    return excerpt(f"{request.method} {request.path}\n{body}".strip(), LONGEST_QUOTE)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _moments(events: list[Event], offending: int | None) -> Iterator[Moment]:
    anchors = [1, len(events), offending or 1]
    end, previous = (events[-1].at if events else None), 0
    for event in events:
        near = any(abs(event.number - anchor) <= NEIGHBOURS for anchor in anchors)
        if near or len(events) <= SHORT_STREAM:
            is_offending = event.number == offending
            whole = is_offending or event is events[0]
            text = event.data if whole else _without_repeats(event, events[0])
            yield Moment(
                event.number,
                at_ms=None if event.at is None else event.at * 1000,
                progress=round(event.at / end, 3) if event.at and end else 0,
                text=_named(event) + excerpt(text, LONGEST_QUOTE if whole else LONGEST_EVENT),
                offending=is_offending,
                left_out=event.number - previous - 1,
            )
            previous = event.number


def _named(event: Event) -> str:
    return "" if event.name == "message" else f"event: {excerpt(event.name, 40)}\n"


def _without_repeats(event: Event, first: Event) -> str:
    """Drops the id, model and so on where they repeat the first event's, so that changes show."""
    envelope = {k: v for k, v in as_dict(first.json).items() if isinstance(v, str | int | None)}
    fields = as_dict(event.json)
    own = {k: v for k, v in fields.items() if k not in envelope or envelope[k] != v}
    if len(own) == len(fields) or len(event.data) > LONGEST_QUOTE:
        return event.data
    return "{…, " + encode_json(own).decode()[1:] if own else "{…}"
