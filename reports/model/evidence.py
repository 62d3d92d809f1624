"""The evidence for a finding: its request, its reply as a timeline, and how to reproduce it."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from llmconform.harness.reply import Reply
from llmconform.harness.reply.body import Event
from llmconform.harness.results import CaseResult, Finding
from llmconform.harness.rules import RULES
from llmconform.harness.rules.gateway.pairing import find_upstream
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.verdict.summary import BrokenRule, TargetSummary
from llmconform.harness.wording import plural
from llmconform.providers.core.exchange import Exchange, FailureKind, Request, encode_json
from llmconform.providers.core.jsonvalues import as_dict
from llmconform.reports.text.commands import check_line, curl

# A report quotes enough to show the fault. The run folder has the rest.
LONGEST_QUOTE = 3000  # characters
LONGEST_EVENT = 400  # characters
LONGEST_SCRIPT = 2**16  # characters of requests that a page holds for one finding
LONGEST_LINE = 1000  # characters that a summary prints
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
        return excerpt("\n".join(excerpt(line, LONGEST_EVENT) for line in lines), LONGEST_QUOTE)

    @cached_property
    def timeline(self) -> list[TimelineEvent]:
        return list(_timeline(self.reply.events, self.event))


@dataclass
class Reproduction:
    """The commands that show a finding again on another machine: curl lines, and our own."""

    manifest: Manifest
    stored: Mapping[str, Exchange]  # by id
    target: TargetInfo
    result: CaseResult
    finding: Finding

    @classmethod
    def of_rule(cls, run: Run, target: TargetSummary, broken: BrokenRule) -> Self:
        """Returns the reproduction of a broken rule's smallest example."""
        result = next(result for result in target.results if result.case == broken.example_case)
        return cls(run.manifest, run.exchanges, target.info, result, broken.example)

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """Returns the exchange that shows the fault or, if it takes several, all of its case's."""
        rule = RULES.get(self.finding.rule)
        alone = not self.result.is_case or (rule is not None and rule.check is not None)
        names = [self.finding.exchange or ""] if alone else self.result.exchanges
        return [self.stored[name] for name in names if name in self.stored]

    @property
    def command(self) -> str | None:
        """Returns the command that reruns the case, or None without a case or its exchanges."""
        if not self.result.is_case or not self.exchanges:
            return None
        return check_line(self.manifest, self.target, self.result.case)

    def script(self) -> str:
        """Returns a curl line for each distinct request, in the order first sent."""
        lines = Counter(map(self._line, self.exchanges))
        script, left_out, remaining = [], 0, LONGEST_SCRIPT
        if port := self.manifest.settings.get("upstream"):
            script.append(
                f"# Behind the gateway: llmconform serve --provider scripted --port {port}"
            )
        if len(self.exchanges) > 1:
            script.append(
                f"# The fault shows across {len(self.exchanges)} requests. "
                "The llmconform command also keeps their timing, and compares the replies."
            )
        for line, times in lines.items():
            if len(line) > remaining:
                left_out += times
                continue
            remaining -= len(line)
            script += [f"# {plural(times, 'time')}:", line] if times > 1 else [line]
        if left_out:
            script.append(f"# Too long to show: {plural(left_out, 'request')}.")
        return "\n".join(script)

    @property
    def shortest(self) -> str | None:
        """Returns one line for a summary: a single short request, or else our command."""
        if any(exchange.upstream is not None for exchange in self.exchanges):
            return self.command  # which also stands behind the gateway
        if len(self.exchanges) == 1 and len(line := self._line(self.exchanges[0])) <= LONGEST_LINE:
            return line
        return self.command

    def _line(self, exchange: Exchange) -> str:
        line = curl(self.target, exchange.request)
        hung_up = exchange.failure and exchange.failure.kind is FailureKind.HUNG_UP
        return f"{line}  # hung up after {len(exchange.body):,} bytes" if hung_up else line


def excerpt(text: str, length: int) -> str:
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
    return excerpt(f"{request.method} {request.path}\n{body}".strip(), LONGEST_QUOTE)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _timeline(events: list[Event], offending: int | None) -> Iterator[TimelineEvent]:
    anchors = [1, len(events), offending or 1]
    end, previous = (events[-1].at if events else None), 0
    for event in events:
        near = any(abs(event.number - anchor) <= NEIGHBOURS for anchor in anchors)
        if near or len(events) <= SHORT_STREAM:
            is_offending = event.number == offending
            whole = is_offending or event is events[0]
            text = event.data if whole else _without_repeats(event, events[0])
            yield TimelineEvent(
                event.number,
                at_ms=None if event.at is None else event.at * 1000,
                progress=round(event.at / end, 3) if event.at and end else 0,
                text=_name_line(event) + excerpt(text, LONGEST_QUOTE if whole else LONGEST_EVENT),
                offending=is_offending,
                left_out=event.number - previous - 1,
            )
            previous = event.number


def _name_line(event: Event) -> str:
    return "" if event.name == "message" else f"event: {excerpt(event.name, 40)}\n"


def _without_repeats(event: Event, first: Event) -> str:
    """Drops the id, model and so on where they repeat the first event's, so that changes show."""
    envelope = {k: v for k, v in as_dict(first.json).items() if isinstance(v, str | int | None)}
    fields = as_dict(event.json)
    own = {k: v for k, v in fields.items() if k not in envelope or envelope[k] != v}
    if len(own) == len(fields) or len(event.data) > LONGEST_QUOTE:
        return event.data
    return "{…, " + encode_json(own).decode()[1:] if own else "{…}"
