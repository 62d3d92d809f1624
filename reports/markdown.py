"""Markdown for pull requests. What a provider said only ever appears as code, which is inert."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from llmconform.harness.compare.gate import Comparison
from llmconform.harness.compare.sections import sections_by_target
from llmconform.harness.results import Level
from llmconform.harness.store.baseline import Section, worst_baseline
from llmconform.harness.store.run import Run
from llmconform.harness.store.stages import StageRow
from llmconform.harness.verdict.clients import ClientVerdict
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.harness.wording import number, percent
from llmconform.reports.model.clients import STANDINGS, ClientTable, client_table
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.providers import ProviderReport, join, read_sources
from llmconform.reports.model.speed import flaw
from llmconform.reports.text.escaping import code

SIGNS = {"good": "✅", "warn": "⚠️", "bad": "❌", "unknown": "❓", "quiet": "➖"}
LONGEST = 60_000  # GitHub refuses a comment of more than 65,536 characters
MOST_LINES = 30


def summary_markdown(run: Run, comparison: Comparison | None = None) -> str:
    return subjects_markdown(join(read_sources([run])), comparison, fidelity_reports([run]))


def subjects_markdown(
    subjects: Sequence[ProviderReport],
    comparison: Comparison | None = None,
    fidelity: Sequence[FidelityReport] = (),
) -> str:
    blocks = ["## llmconform"]
    if comparison:
        blocks += _comparison(comparison.exit_status, sections_by_target(comparison))
    elif stored := [(subject.name, one) for subject in subjects for one in subject.baselines]:
        status = worst_baseline(one for _, one in stored).status
        blocks += _comparison(status, [(name, one.sections) for name, one in stored])
    if subjects or not fidelity:
        blocks.append(_verdicts(subjects))
    if clients := client_table(subjects):
        blocks.append(_clients(clients))
    for report in fidelity:
        blocks += _fidelity(report)
    for subject in subjects:
        blocks += _details(subject, folded=bool(comparison or subject.baselines))
    text = ""
    for block in blocks:
        if len(text) + len(block) > LONGEST:
            return f"{text}The rest is in report.html.\n"
        text += f"{block}\n\n"
    return text.removesuffix("\n")


def _comparison(status: int, groups: Iterable[tuple[str, list[Section]]]) -> Iterator[str]:
    yield f"{SIGNS[('good', 'bad', 'unknown')[status]]} **{BASELINE_VERDICTS[status]}**"
    for name, sections in groups:
        yield f"### {code(name)}"
        for title, lines, blocks in sections:
            body = _bullets([code(line) for line in lines])
            yield f"**{title}**\n\n{body}" if blocks else _folded(f"{title} ({len(lines)})", body)


def _verdicts(subjects: Sequence[ProviderReport]) -> str:
    rows = [
        [
            code(subject.name),
            ", ".join(map(code, subject.models)),
            f"{SIGNS[subject.standing.tone]} **{subject.standing.word}**: {subject.grounds}",
            *map(str, (subject.conformance, subject.coverage, subject.model_score)),
        ]
        for subject in subjects
    ]
    return _table(
        ["Provider", "Model", "Verdict", "Conformance", "Coverage", "Model's score"], rows
    )


def _clients(table: ClientTable) -> str:
    rows = [[f"{row.title} ({row.basis})", *map(_client, row.cells)] for row in table.rows]
    return _table(["Client", *map(code, table.providers)], rows)


def _client(client: ClientVerdict | None) -> str:
    if client is None:
        return ""
    word, tone = STANDINGS[client.status]
    reasons = [f"{code(harm.finding.rule)}: {harm.how}" for harm in client.issues]
    reasons += map(code, filter(None, [client.blocker, *map(str, client.unknowns)]))
    return " ".join([f"{SIGNS[tone]} **{word}**", *reasons])


def _details(subject: ProviderReport, folded: bool) -> Iterator[str]:
    broken = [b for b in subject.summary.broken if b.level in (Level.MUST, Level.SHOULD)]
    if broken or subject.problems or subject.stages:
        yield f"### {code(subject.name)}{' in this run' if folded else ''}"
    if subject.problems:
        yield _bullets([code(problem) for problem in subject.problems])
    if broken:
        rows = [
            [
                b.level.upper() + (" (waived)" if b.waived else ""),
                code(b.rule),
                str(len(b.cases)),
                f"{code(b.example_case)} {code(b.example.message)}",
            ]
            for b in broken
        ]
        table = _table(["Level", "Broken rule", "Cases", "Smallest example"], rows)
        yield _folded("Broken rules", table) if folded else table
    if subject.stages:
        heads = [
            "Stage",
            "Requests",
            "Failed",
            "First token p50, ms",
            "Per token p50, ms",
            "Tokens/s",
            "Cached",
        ]
        if answers := [f"{a.workload}: {line}" for a in subject.speed for line in a.conclusions]:
            yield _bullets(answers)
        stages = [stage.row for stage in subject.stages.values()]
        yield _table(heads, list(map(_stage, stages)))
        yield from (_turns(row) for row in stages if len(row["turns"]) > 1)


def _fidelity(report: FidelityReport) -> Iterator[str]:
    word, tone = report.standing
    yield f"### Fidelity of {code(report.name)}"
    against = f", against {code(report.reference)}" if report.reference else ""
    yield " ".join([f"{SIGNS[tone]} **{word}**{against}.", *report.findings])
    rows = [[row.title, row.state.word, row.figures, code(row.score.detail)] for row in report.rows]
    yield _table(["Test", "Result", "Figure (95% interval)", "Details"], rows)


def _stage(row: StageRow) -> list[str]:
    return [
        code(row["stage"]) + (f" **{flaw(row)}**" if flaw(row) else ""),
        f"{row['requests']:,}",
        f"{row['failed']:,}",
        *map(number, (row["ttft_ms"]["p50"], row["tpot_ms"]["p50"], row["output_tokens_per_s"])),
        percent(row["cached_share"]),
    ]


def _turns(row: StageRow) -> str:
    rows = [
        [
            str(turn["turn"]),
            number(turn["ttft_ms"]),
            *map(percent, (turn["cached_share"], turn["ideal_cached_share"])),
        ]
        for turn in row["turns"][:MOST_LINES]
    ]
    table = _table(["Turn", "First token p50, ms", "Cached", "Ideal"], rows)
    return _folded(f"<code>{escape(row['stage'])}</code> by turn", table)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    """A bar ends a cell even inside code. Backslashes before one could undo its escape."""
    return re.sub(r"(\\*)\|", lambda match: f"{match[1] * 2}\\|", text)


def _bullets(lines: list[str]) -> str:
    rest = [f"and {len(lines) - MOST_LINES} more"] if len(lines) > MOST_LINES else []
    return "\n".join(f"- {line}" for line in [*lines[:MOST_LINES], *rest])


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
