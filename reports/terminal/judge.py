"""The output of `llmconform judge`."""

import json
from collections import Counter
from collections.abc import Iterator

from llmconform.harness.results import Finding, Level
from llmconform.harness.rules import RULES
from llmconform.harness.rules.core.registry import title_of
from llmconform.harness.verdict.rejudge import Judged
from llmconform.harness.wording import plural
from llmconform.reports.model.escaping import one_line, unquoted
from llmconform.reports.terminal.screen import BOLD, paint, paint_as


def json_line(judged: Judged) -> str:
    origin = {"target": judged.target, "case": judged.case} if judged.case else {}
    findings = [_finding_json(finding) for finding in judged.findings]
    return json.dumps({"id": judged.id, **origin, "findings": findings})


def _finding_json(finding: Finding) -> dict[str, object]:
    fields = {
        "rule": finding.rule,
        "level": finding.level,
        "message": finding.message,
        "event": finding.event,
        "path": finding.path,
        "breaks": _breaks(finding),
        "sdk": finding.sdk,
        "waived": finding.waived,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _breaks(finding: Finding) -> str | None:
    return RULES[finding.rule].breaks or None if finding.rule in RULES else None


class RuleCounts:
    """Counts each broken rule over the judged exchanges, and keeps its smallest example."""

    def __init__(self) -> None:
        self.exchanges = 0
        self._worst = Counter[Level]()
        self._counts = Counter[str]()
        self._examples: dict[str, tuple[tuple[bool, int, int], str, Finding]] = {}

    def add(self, judged: Judged) -> None:
        self.exchanges += 1
        levels = [finding.level for finding in judged.findings if finding.waived is None]
        self._worst[min(levels, key=lambda level: level.rank, default=Level.INFO)] += 1
        name = f"{judged.target}, {judged.case}, {judged.id}" if judged.case else judged.id
        for finding in judged.findings:
            self._counts[finding.rule] += 1
            weight = (finding.waived is not None, finding.level.rank, judged.size)
            if finding.rule not in self._examples or weight < self._examples[finding.rule][0]:
                self._examples[finding.rule] = (weight, name, finding)

    def text(self) -> str:
        examples = [(name, finding) for _, name, finding in self._examples.values()]
        examples.sort(key=lambda pair: (pair[1].level.rank, -self._counts[pair[1].rule]))
        lines = [line for name, finding in examples for line in self._lines(name, finding)]
        must, should = self._worst[Level.MUST], self._worst[Level.SHOULD]
        total = (
            f"{plural(self.exchanges, 'exchange')} judged: {must:,} broke a MUST rule, "
            f"{should:,} only SHOULD rules, and {self.exchanges - must - should:,} neither."
        )
        return "\n".join([*lines, "", total]) if lines else total

    def _lines(self, name: str, finding: Finding) -> Iterator[str]:
        level = paint_as(finding.level, f"{finding.level.upper():6}")
        count = plural(self._counts[finding.rule], "exchange")
        yield f"{level} {paint(one_line(unquoted(title_of(finding.rule))), BOLD)}"
        yield f"{'':7}{one_line(finding.rule)}  {count}, as in {one_line(name)}"
        notes = {
            "": finding.message,
            "At: ": finding.place,
            "Breaks: ": finding.level is not Level.INFO and _breaks(finding),
            "In the official SDK: ": finding.sdk,
            "Waived: ": finding.waived,
        }
        yield from (f"{'':7}{label}{one_line(note)}" for label, note in notes.items() if note)
