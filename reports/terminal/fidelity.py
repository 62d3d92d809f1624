"""A fidelity run in the terminal: its estimate, its progress and its scores."""

import json
from collections.abc import Iterator, Sequence

from llmconform.harness.config.targets import Target
from llmconform.harness.fidelity.abilities import declared_abilities
from llmconform.harness.fidelity.plan import FidelityPlan
from llmconform.harness.fidelity.scores import Example, Grade, Topic
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.harness.wording import plural
from llmconform.reports.model.fidelity import FidelityReport, ScoreRow
from llmconform.reports.terminal.screen import BOLD, DIM, GREEN, RED, YELLOW, LiveLine, paint
from llmconform.reports.text.escaping import one_line

COLOURS = {"good": GREEN, "warn": YELLOW, "bad": RED, "unknown": YELLOW, "quiet": DIM}
LINES_IN_A_LOG = 4
BEFORE, AFTER = 30, 50  # characters shown around the place where two replies part
INDENT = " " * 31
# Their counts are worth a line even when they match.
TELLING = (Topic.TAIL, Topic.TOOL_CHOICE, Topic.TOOL_ARGUMENTS)


class FidelityDisplay:
    def __init__(self, plan: FidelityPlan) -> None:
        self._verb = "Comparing" if plan.reference else "Recording"
        self._line = LiveLine()
        for remark in plan.remarks:
            self._line.keep(one_line(remark))

    def show(self, label: str, done: int, total: int) -> None:
        if self._line.on_terminal or done % max(1, -(-total // LINES_IN_A_LOG)) == 0:
            text = f"{self._verb} {one_line(label)}: {done} of {plural(total, 'request')}"
            self._line.show(self._line.fit(text))

    def clear(self) -> None:
        self._line.clear()


def dry_run_text(plan: FidelityPlan, targets: Sequence[Target]) -> str:
    lines = [*map(one_line, plan.remarks)]
    hoped = [declared_abilities(target.config.lacks, Capabilities()) for target in targets]
    for target, abilities in zip(targets, hoped, strict=True):
        first, again = plan.passes(plan.items(hoped), abilities)
        sent = [*first, *again]
        size = sum(len(json.dumps(item.fields, ensure_ascii=False).encode()) for item in sent)
        lines.append(
            f"{one_line(target.label)}: {plural(len(sent), 'request')}, about "
            f"{size // BYTES_PER_TOKEN:,} input tokens and up to "
            f"{sum(item.tokens for item in sent):,} output tokens."
        )
    note = "Nothing was sent. First contact, retries and a reasoning model's thinking are extra."
    return "\n".join([*lines, note])


def fidelity_text(reports: Sequence[FidelityReport]) -> str:
    lines = [line for report in reports for line in ["", *_report_lines(report)]]
    return "\n".join(lines)


def _report_lines(report: FidelityReport) -> Iterator[str]:
    word, tone = report.standing
    model = report.result.info.model
    title = report.name if not model or model in report.name else f"{report.name} ({model})"
    yield f"{paint(one_line(title), BOLD)}: {paint(word.upper(), COLOURS[tone])}"
    if report.reference:
        yield f"  Against {one_line(report.reference)}."
    yield from (f"  {one_line(sentence)}" for sentence in report.findings)
    for row in report.rows:
        yield from _row_lines(row)
    for row in report.telling_rows[:1]:
        yield from _example_lines(row.score.examples[0], is_noise=row.is_noise)
    used = {row.score.statistic: row.statistic for row in report.rows}
    for name in ("margin", "miss", "wording"):  # a weaker test than KL was used
        if name in used:
            yield paint(f"  {used[name].name.capitalize()}. {used[name].meaning}", DIM)


def _row_lines(row: ScoreRow) -> Iterator[str]:
    word, tone = row.state
    has_figures = row.found and row.score.statistic != "gap"
    said = row.figures if has_figures else row.score.detail
    yield f"  {paint(f'{word:11}', COLOURS[tone])} {row.title:16} {one_line(said)}"
    if has_figures and (row.score.grade is not Grade.MATCHES or row.score.topic in TELLING):
        yield paint(f"{INDENT}{one_line(row.score.detail)}", DIM)
    if row.score.problem:
        yield f"{INDENT}Instead of an answer: {one_line(row.score.problem)}"


def _example_lines(example: Example, *, is_noise: bool) -> Iterator[str]:
    start = max(0, example.shared - BEFORE)
    names = ("first pass", "second pass") if is_noise else ("reference", "this one")
    yield f"  The worst pair, for: {one_line(example.prompt)[-70:]}"
    for name, text in zip(names, (example.reference, example.reply), strict=True):
        shown = one_line(text[start : example.shared + AFTER]) or "(nothing)"
        yield f"    {name + ':':13}{'…' if start else ''}{shown}"
