"""Prints a fidelity run: its estimate, its progress and its scores."""

import json
from collections.abc import Iterator, Sequence

from llmconform.harness.config.targets import Target
from llmconform.harness.fidelity.items import declared_support
from llmconform.harness.fidelity.plan import FidelityPlan
from llmconform.harness.fidelity.scores import Example, Grade, Topic
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.harness.wording import plural
from llmconform.reports.model.escaping import one_line
from llmconform.reports.model.fidelity import FidelityReport, ScoreRow
from llmconform.reports.terminal.check import target_title
from llmconform.reports.terminal.screen import BOLD, DIM, LiveLine, paint, paint_as, token_estimate

LINES_IN_A_LOG = 4  # of progress, for each provider
BEFORE = 30  # characters shown before the place where two replies diverge
AFTER = 50  # characters shown after it
INDENT = " " * 32
# Their counts are worth a line even when they match.
ALWAYS_DETAILED = (Topic.TAIL, Topic.TOOL_CHOICE, Topic.TOOL_ARGUMENTS)


class FidelityDisplay(LiveLine):
    def __init__(self, plan: FidelityPlan) -> None:
        super().__init__()
        self._verb = "Comparing" if plan.reference else "Recording"
        for remark in plan.remarks:
            self.keep(one_line(remark))

    def show(self, label: str, done: int, total: int) -> None:
        if self.on_terminal or done % max(1, -(-total // LINES_IN_A_LOG)) == 0:
            text = f"{self._verb} {one_line(label)}: {done} of {plural(total, 'request')}"
            self.update(self.fit(text))


def dry_run_text(plan: FidelityPlan, targets: Sequence[Target]) -> str:
    lines = [*map(one_line, plan.remarks)]
    declared = [declared_support(target.config.lacks, Capabilities()) for target in targets]
    for target, support in zip(targets, declared, strict=True):
        first, second = plan.passes(plan.items(declared), support)
        sent = [*first, *second]
        size = sum(len(json.dumps(item.fields, ensure_ascii=False).encode()) for item in sent)
        tokens = token_estimate(size // BYTES_PER_TOKEN, sum(item.tokens for item in sent))
        lines.append(f"{one_line(target.label)}: {plural(len(sent), 'request')}, {tokens}.")
    note = "Nothing was sent. First contact, retries and a reasoning model's thinking are extra."
    return "\n".join([*lines, note])


def fidelity_text(reports: Sequence[FidelityReport]) -> str:
    return "\n".join(line for report in reports for line in ["", *_report_lines(report)])


def _report_lines(report: FidelityReport) -> Iterator[str]:
    word, tone = report.verdict_label
    info = report.result.info
    yield f"{paint(target_title(info), BOLD)}: {paint_as(tone, word.upper())}"
    if info.deployment_text:
        yield f"  Deployment: {one_line(info.deployment_text)}"
    if report.reference:
        yield f"  Against {one_line(report.reference)}."
    yield from (f"  {one_line(sentence)}" for sentence in report.explanation)
    for row in report.rows:
        yield from _row_lines(row)
    for row in report.example_rows[:1]:
        yield from _example_lines(row.score.examples[0], is_noise=row.is_noise)
    used = {row.score.statistic: row.statistic for row in report.rows}
    for name in ("margin", "miss", "wording"):  # a weaker test than KL was used
        if name in used:
            yield paint(f"  {used[name].name.capitalize()}. {used[name].meaning}", DIM)


def _row_lines(row: ScoreRow) -> Iterator[str]:
    word, tone = row.state
    has_figures = row.estimate and row.score.statistic != "gap"
    said = row.figures if has_figures else row.score.detail
    yield f"  {paint_as(tone, f'{word:11}')} {row.title:17} {one_line(said)}"
    if has_figures and (row.score.grade is not Grade.MATCHES or row.score.topic in ALWAYS_DETAILED):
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
