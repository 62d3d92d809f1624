"""Prints the progress of `check` and `serve`, and the findings of any run."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from llmconform.harness.results import CaseResult, Finding, Level, Outcome
from llmconform.harness.sending.tokens import input_tokens, output_limit
from llmconform.harness.store.run import Run, TargetInfo
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.criteria import model_score
from llmconform.harness.verdict.summary import TargetSummary
from llmconform.harness.wording import listed, plural
from llmconform.providers.core.exchange import load_exchange
from llmconform.reports.model.escaping import one_line, printable, unquoted
from llmconform.reports.model.providers import (
    CLIENT_LABELS,
    EFFECTS,
    ProviderReport,
    client_basis,
    traffic_note,
)
from llmconform.reports.model.reproduction import Reproduction
from llmconform.reports.terminal.screen import BOLD, DIM, LiveLine, paint, paint_as, token_estimate

LONGEST_SILENCE = 60  # seconds, since CI systems stop a job that prints nothing


class Progress(LiveLine):
    """A check's status line. Only a case that fails for a new cause stays, or reaches a log."""

    def __init__(self, targets: list[TargetInfo], total: int, *, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self._seen_causes: set[tuple[str, str]] = set()  # each with its provider
        self._last_kept = time.monotonic()
        self._targets = {target.name: target for target in targets}
        self._total, self._done = total, 0
        self._announced: set[str] = set()
        self._heading: str | None = None  # the target that the last heading named

    def show(self, result: CaseResult) -> None:
        if result.target not in self._announced:
            self._head(result.target)
        self._done += 1
        count = f"{self._done:{len(str(self._total)) + 2}}/{self._total}"
        outcome = paint_as(result.outcome, f"{result.outcome:12}")
        rules = {f.rule: None for f in result.findings if f.level.is_fault}
        detail = one_line(f"{result.case}  ") + "  " + one_line(", ".join(rules) or result.reason)
        line = f"{count} {outcome} {self.fit(detail, beside=len(count) + 15)}".rstrip()
        silent = not self.on_terminal and time.monotonic() - self._last_kept > LONGEST_SILENCE
        if self._has_new_cause(result) or self._verbose or silent:
            self._head(result.target)
            self.keep(line)
            self._last_kept = time.monotonic()
        elif self.on_terminal:
            self.update(line)

    def _head(self, target: str) -> None:
        if target != self._heading:
            self._heading = target
            self._announced.add(target)
            self.keep(paint(f"Checking {target_title(self._targets[target])}", BOLD))

    def _has_new_cause(self, result: CaseResult) -> bool:
        """Returns whether it failed for a cause that no earlier case of its provider had."""
        if result.outcome not in (Outcome.FAIL, Outcome.ERROR):
            return False
        causes = [finding.rule for finding in result.findings] or [result.reason]
        new = {(result.target, cause) for cause in causes} - self._seen_causes
        self._seen_causes |= new
        return bool(new)


def details_text(providers: Sequence[ProviderReport]) -> str:
    """Returns every finding of one run, and then the reasons for each client's verdict."""
    parts = [list(_provider_lines(provider)) for provider in providers]
    parts.append([line for provider in providers for line in _client_lines(provider)])
    return "\n".join(line for part in parts if part for line in ["", *part])


def finding_lines(finding: Finding) -> list[str]:
    first = f"{finding.level.upper()} {finding.rule}: {one_line(finding.message)}"
    return [first, *_notes(finding)]


def dry_run_text(dry_run: Run) -> str:
    requests, tokens_in, tokens_out = Counter[str](), Counter[str](), Counter[str]()
    for row in dry_run.rows("exchanges"):
        exchange, target = load_exchange(row), row["target"]
        requests[target] += 1
        if exchange.status == 200:
            tokens_in[target] += input_tokens(exchange.request)
            tokens_out[target] += output_limit(exchange.request) or 0
    cases = Counter(result.target for result in dry_run.results())
    lines = [
        f"{one_line(target)}: {plural(cases[target], 'case')}, {plural(count, 'request')}, "
        f"{token_estimate(tokens_in[target], tokens_out[target])}."
        for target, count in requests.items()
    ]
    note = "Nothing was sent. Retries, a reasoning model's thinking and refused prompts are extra."
    return "\n".join([*lines, note])


def target_title(target: TargetInfo) -> str:
    """Returns a provider's label, with its model unless the label names it."""
    named = not target.model or target.model in target.name
    return one_line(target.name if named else f"{target.name} ({target.model})")


def _provider_lines(provider: ProviderReport) -> Iterator[str]:
    run, target, *_ = provider.sources[-1]
    lines = [line for cause in target.causes for line in _cause_lines(run, target, cause)]
    if run.manifest.command == "check":
        lines += _count_lines(target)
    answered = (one for one in target.results if one.requests and not one.unanswered)
    lines += (f"  {one_line(unquoted(traffic_note(one)))}" for one in answered)
    if lines:
        yield paint(f"{target_title(target.info)}, in the {provider.api}", BOLD)
    yield from lines


def _level(level: Level) -> str:
    return paint_as(level, f"{level.upper():6}")


def _extent(broken: BrokenRule) -> str:
    where = f"{plural(broken.count, 'time')}, as in {one_line(broken.example_case)}"
    return f"{one_line(broken.name)}  {where}"


def cause_notes(cause: Cause) -> Iterator[str]:
    """Yields the lines on a finding's trigger and on its consequences."""
    if cause.trigger:
        yield f"  {cause.trigger.sentence}"
    if cause.consequences:
        yield f"  {cause.lead_in}:"
        yield from (f"    {_level(one.level)} {_extent(one)}" for one in cause.consequences)


def _cause_lines(run: Run, target: TargetSummary, cause: Cause) -> Iterator[str]:
    broken = cause.broken
    title = one_line(unquoted(broken.title))
    if broken.level == Level.INFO:
        yield f"  {_level(cause.level)} {title}  {paint(_extent(broken), DIM)}"
        return
    yield f"  {_level(cause.level)} {paint(title, BOLD)}"
    details = [
        f"  {_extent(broken)}",
        f"  {one_line(broken.example.message)}",
        *_notes(broken.example),
    ]
    if len(broken.fields) > 1:
        details.append(f"  Fields changed in these cases: {one_line(', '.join(broken.fields))}")
    elif len(broken.faults) > 1 and broken.example.fault:  # and not names of cases
        details.append(f"  Its faults: {one_line(listed(broken.faults, most=12))}")
    details += cause_notes(cause)
    gates = any(one.example.fails(run.strict) for one in cause.rules)
    if gates and (line := Reproduction.of_rule(run, target, broken, target.causes).shortest):
        details.append("  " + paint(printable(line), DIM))
    yield from (" " * 7 + line for line in details)


def _notes(finding: Finding) -> Iterator[str]:
    if finding.place:
        yield f"  At: {one_line(finding.place)}"
    if finding.sdk:
        yield f"  In the official SDK: {one_line(finding.sdk)}"
    if finding.flaky:
        yield "  It comes and goes: the same request does not always show it."
    if finding.waived is not None:
        yield f"  Waived: {one_line(finding.waived)}"


def _count_lines(target: TargetSummary) -> Iterator[str]:
    outcomes = target.cases
    outcomes[Outcome.UNSUPPORTED] -= (unplayable := sum(r.is_unplayable for r in target.results))
    counts = [f"{count} {outcome}" for outcome, count in outcomes.items() if count]
    counts += [f"{unplayable} not for this family"] if unplayable else []
    if flaky := sum(result.flaky for result in target.results):
        counts.append(f"{flaky} of them flaky")
    yield f"  {plural(len(target.results), 'case')}: {', '.join(counts) or 'none ran'}."
    if target.info.asked:
        yield f"  It had to be asked {one_line('; '.join(target.info.asked))}."
    right, tested = model_score(target.results)
    if tested:
        yield f"  The model itself got {right} of {tested} right; the verdict is on the server."


def _client_lines(provider: ProviderReport) -> Iterator[str]:
    for client in provider.summary.clients:
        word, tone = CLIENT_LABELS[client.status]
        title = paint(f"{client.profile.title} with {one_line(provider.base_name)}", BOLD)
        verdict = paint_as(tone, word.upper())
        yield f"{title}: {verdict}  {paint(f'({client_basis(client)})', DIM)}"
        if client.blocker:
            yield f"  {client.blocker}"
        for issue in client.issues:
            rule, how = paint(issue.finding.rule, BOLD), unquoted(issue.how)
            yield f"  {EFFECTS[issue.effect]} {rule}, in {issue.case}. {how}"
            if issue.finding.message not in issue.how:
                yield f"    {one_line(issue.finding.message)}"
        yield from (f"  {one_line(str(unknown))}" for unknown in client.unknowns)


def show_finding(case: str, finding: Finding) -> None:
    """Prints a finding of `serve`: the first in full, and then a line at 10, 100 and so on."""
    is_power_of_ten = math.log10(finding.count).is_integer()
    if not finding.level.is_fault or not is_power_of_ten:
        return
    if finding.count == 1:
        first, *notes = finding_lines(finding)
        _log("\n".join([f"{case} {first}", *notes, f"  Exchange: {finding.exchange}"]))
    else:
        _log(f"{case} {finding.level.upper()} {finding.rule}: {finding.count:,} times so far")


def show_error(message: str) -> None:
    _log(one_line(message))


def _log(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)
