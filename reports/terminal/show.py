"""The output of `llmconform show` for one rule, case or exchange of a run."""

import textwrap
from collections.abc import Iterator

from llmconform.harness.results import CaseResult, Finding
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.wording import listed, moment, number, plural
from llmconform.providers.core.exchange import Exchange
from llmconform.reports.model.escaping import one_line, printable, unquoted
from llmconform.reports.model.evidence import Evidence
from llmconform.reports.model.findings import Occurrence
from llmconform.reports.model.providers import ProviderReport
from llmconform.reports.model.reproduction import curl
from llmconform.reports.terminal.check import cause_notes, finding_lines
from llmconform.reports.terminal.screen import BOLD, DIM, RED, aligned, paint, paint_as

REQUEST_HEADS = ["Time, UTC", "Exchange", "The reply's id", "Last message"]


def rule_lines(provider: ProviderReport, broken: BrokenRule) -> Iterator[str]:
    """Yields a broken rule's smallest example, with all that a bug report needs."""
    finding, rule, target = broken.example, RULES.get(broken.rule), provider.summary
    occurrence = Occurrence(provider, Cause(broken))
    yield paint(one_line(unquoted(broken.title)), BOLD)
    yield one_line(f"{target.info.name}: {broken.example_case}")
    yield from finding_lines(finding)
    if rule:
        yield f"  The rule: {one_line(rule.statement)}"
    if rule and rule.breaks:
        yield f"  What breaks: {one_line(rule.breaks)}"
    yield f"  In {plural(len(broken.cases), 'case')}: {one_line(listed(broken.cases))}"
    for cause in target.causes:
        if cause.broken.key == broken.key:
            yield from cause_notes(cause)
        elif any(one.key == broken.key for one in cause.consequences):
            yield f"  A consequence of {one_line(cause.broken.name)}."
    yield from _example_lines(occurrence)


def _example_lines(occurrence: Occurrence) -> Iterator[str]:
    if table := occurrence.table:
        yield from _table(table.title, [table.heads, *table.rows])
    if requests := occurrence.requests:
        rows = [
            [moment(r["started"]), r["exchange"], r["reply_id"], r["last_message"]]
            for r in requests
        ]
        yield from _table("Your requests that broke it", [REQUEST_HEADS, *rows])
    if evidence := occurrence.evidence:
        yield from _evidence_lines(evidence)
        if upstream := evidence.upstream:
            yield from _section("The upstream got", upstream.request)
            yield from _section(f"The upstream sent {upstream.status}", upstream.quoted_reply)
    if other := occurrence.counterpart:
        yield from _section(f"The other request, {other.exchange.id}", other.request)
        yield from _section(other.status, other.quoted_reply)
    reproduction = occurrence.reproduction
    if reproduction.exchanges:
        yield from _section("To reproduce", reproduction.script(), indent="")
    if reproduction.command:
        yield from _section("To run the case again", reproduction.command, indent="")


def case_lines(run: Run, result: CaseResult) -> Iterator[str]:
    outcome = paint_as(result.outcome, result.outcome)
    yield f"{paint(one_line(f'{result.target}: {result.case}'), BOLD)}  {outcome}"
    yield from (f"  {one_line(text)}" for text in (result.title, result.reason) if text)
    for finding in {
        (finding.rule, finding.puppet_fault): finding for finding in reversed(result.findings)
    }.values():
        yield from (f"  {line}" for line in finding_lines(finding))
    samples = run.rows("samples") if result.stage else ()
    outputs = {row["exchange"]: row["output"] for row in samples if row["output"]}
    for name in result.exchanges:
        if exchange := run.exchanges.get(name):
            request = exchange.request
            broke = ", ".join(one.rule for one in result.findings if one.exchange == name)
            came = f"{request.method} {request.path}, {Evidence(exchange).status}"
            came += f", {outputs[name]}" if name in outputs else ""
            yield f"  {one_line(name)}  {one_line(came)}  {paint(one_line(broke), RED)}".rstrip()


def exchange_lines(target: TargetInfo, exchange: Exchange, found: list[Finding]) -> Iterator[str]:
    """Yields an exchange in full. Nothing is left out, unlike in a report."""
    request = exchange.request
    yield paint(one_line(f"{target.name}: exchange {exchange.id}"), BOLD)
    for finding in found:
        yield from finding_lines(finding)
    for title, text in Evidence(exchange).puppet.items():
        yield from _section(title, text)
    yield from _section(f"{request.method} {request.path}", _text(request.encode()))
    headers = "".join(f"{name}: {value}\n" for name, value in exchange.headers.items())
    yield from _section(Evidence(exchange).status, f"{headers}\n{_text(exchange.body)}")
    for arrival in exchange.upstream or []:
        got = f"The upstream got {arrival.request.method} {arrival.request.path}"
        yield from _section(got, _text(arrival.request.encode()))
        yield from _section(f"The upstream sent {Evidence(arrival).status}", _text(arrival.body))
    yield from _section("To reproduce", curl(target, request), indent="")


def _evidence_lines(evidence: Evidence) -> Iterator[str]:
    for title, text in evidence.puppet.items():
        yield from _section(title, text)
    yield from _section(f"Request {evidence.exchange.id}", evidence.request)
    if not evidence.timeline:
        yield from _section(evidence.status, evidence.body)
        return
    yield from _section(evidence.status, "")
    for event in evidence.timeline:
        if event.left_out:
            yield paint(f"      {plural(event.left_out, 'more event')}", DIM)
        line = f"{event.number:3} {number(event.at_ms):>6} ms  {one_line(event.text)}"
        yield paint(f"> {line}", RED) if event.offending else f"  {line}"


def _table(title: str, rows: list[list[str]]) -> Iterator[str]:
    lines = aligned([list(map(one_line, row)) for row in rows], left=len(rows[0]), indent="")
    return _section(title, "\n".join(lines))


def _section(title: str, text: str, indent: str = "  ") -> Iterator[str]:
    yield f"\n{paint(one_line(title), BOLD)}"
    if text:
        yield textwrap.indent(printable(text.rstrip()), indent)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
