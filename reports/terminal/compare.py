"""What `llmconform compare` prints."""

from llmconform.harness.compare.gate import Comparison
from llmconform.harness.wording import BASELINE_VERDICTS
from llmconform.reports.escaping import one_line
from llmconform.reports.model.comparison import sections_by_target


def comparison_text(comparison: Comparison) -> str:
    lines = []
    for name, sections in sections_by_target(comparison):
        lines += [one_line(name)]
        for section in sections:
            lines += [f"  {section.title}", *(f"    {one_line(line)}" for line in section.lines)]
        lines += [""]
    return "\n".join([*lines, BASELINE_VERDICTS[comparison.exit_status]])
