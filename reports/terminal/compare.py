"""A comparison with a baseline, as `compare` and `--baseline` print it."""

from collections.abc import Iterable, Sequence

from llmconform.harness.store.run import BaselineResult, Section, worst_baseline
from llmconform.harness.verdict.compare import Comparison
from llmconform.harness.verdict.compare_sections import sections_by_target
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.reports.model.escaping import one_line


def comparison_text(comparison: Comparison) -> str:
    return _text(sections_by_target(comparison), comparison.exit_status)


def baselines_text(baselines: Sequence[BaselineResult]) -> str:
    groups = [(one.target, one.sections) for one in baselines if one.sections]
    return _text(groups, worst_baseline(baselines).status)


def _text(groups: Iterable[tuple[str, list[Section]]], status: int) -> str:
    lines = []
    for name, sections in groups:
        lines += [one_line(name)]
        for section in sections:
            lines += [f"  {section.title}", *(f"    {one_line(line)}" for line in section.lines)]
        lines += [""]
    return "\n".join([*lines, BASELINE_VERDICTS[status]])
