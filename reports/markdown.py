"""Writes Markdown for pull requests. A provider's words appear only as code, which is inert."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from llmconform.harness.store.run import Run, Section, worst_baseline
from llmconform.harness.store.stages import StageRow
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.clients import ClientVerdict
from llmconform.harness.verdict.compare import Comparison
from llmconform.harness.verdict.compare_sections import sections_by_target
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.harness.wording import in_words, number, percent, plural
from llmconform.reports.model.escaping import code
from llmconform.reports.model.features import State
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.providers import (
    CLIENT_LABELS,
    ProviderReport,
    client_table,
    join_by_label,
    read_sources,
)
from llmconform.reports.model.puppets import Result, puppet_matrix
from llmconform.reports.model.speed import COLUMNS, caveat

ICONS = {"good": "✅", "warn": "⚠️", "bad": "❌", "unknown": "❓", "quiet": "➖"}
LONGEST_COMMENT = 60_000  # characters; GitHub refuses more than 65,536
MOST_LINES = 30  # of a list, or of a table by turn


def summary_markdown(run: Run, comparison: Comparison | None = None) -> str:
    providers = join_by_label(read_sources([run]))
    return providers_markdown(providers, comparison, fidelity_reports([run]))


def providers_markdown(
    providers: Sequence[ProviderReport],
    comparison: Comparison | None = None,
    fidelity: Sequence[FidelityReport] = (),
) -> str:
    blocks = ["## llmconform"]
    if comparison:
        blocks += _comparison(comparison.exit_status, sections_by_target(comparison))
    elif stored := [(provider.name, one) for provider in providers for one in provider.baselines]:
        status = worst_baseline(one for _, one in stored).status
        blocks += _comparison(status, [(name, one.sections) for name, one in stored])
    if providers[1:] and (matrix := puppet_matrix(providers)):
        rows = [[code(name), *map(_puppet_cell, cells)] for name, cells in matrix.rows.items()]
        blocks.append(_table(["Family's template", *map(code, matrix.engines)], rows))
    if providers or not fidelity:
        blocks.append(_verdicts(providers))
        lines = (_deployment(one.base_name, text) for one in providers for text in one.deployments)
        blocks += dict.fromkeys(lines)  # once for all of a provider's APIs
    if clients := client_table(providers):
        rows = [[f"{c.title} ({c.basis})", *map(_client, c.cells.values())] for c in clients]
        blocks.append(_table(["Client", *map(code, clients[0].cells)], rows))
    for report in fidelity:
        blocks += _fidelity(report)
    for provider in providers:
        blocks += _details(provider, folded=bool(comparison or provider.baselines))
    text = ""
    for block in blocks:
        if len(text) + len(block) > LONGEST_COMMENT:
            return f"{text}The rest is in report.html.\n"
        text += f"{block}\n\n"
    return text.removesuffix("\n")


def _comparison(status: int, groups: Iterable[tuple[str, list[Section]]]) -> Iterator[str]:
    yield f"{ICONS[('good', 'bad', 'unknown')[status]]} **{BASELINE_VERDICTS[status]}**"
    for name, sections in groups:
        yield f"### {code(name)}"
        for title, lines, blocks in sections:
            body = _bullets([code(line) for line in lines])
            yield f"**{title}**\n\n{body}" if blocks else _folded(f"{title} ({len(lines)})", body)


def _verdicts(providers: Sequence[ProviderReport]) -> str:
    heads = ["Provider", "Model", "Verdict", "Conformance", "Coverage", "Model's score"]
    rows = []
    for provider in providers:
        verdict = f"{_label(provider.verdict_label)}: {provider.reasons_text}"
        shares = map(str, (provider.conformance, provider.coverage, provider.model_score))
        rows.append([code(provider.name), ", ".join(map(code, provider.models)), verdict, *shares])
    return _table(heads, rows)


def _puppet_cell(results: Sequence[Result]) -> str:
    texts = (f"{one.api} {_label(one.state)} {one.note}".strip() for one in results)
    return "<br>".join(texts) or "not run"


def _deployment(name: str, text: str) -> str:
    return f"Deployment of {code(name)}: {code(text)}"


def _label(state: State) -> str:
    return f"{ICONS[state.tone]} **{state.word}**"


def _client(client: ClientVerdict | None) -> str:
    if client is None:
        return ""
    reasons = [f"{code(issue.finding.rule)}: {issue.how}" for issue in client.issues]
    reasons += map(code, filter(None, [client.blocker, *map(str, client.unknowns)]))
    return " ".join([_label(CLIENT_LABELS[client.status]), *reasons])


def _details(provider: ProviderReport, folded: bool) -> Iterator[str]:
    broken = [cause for cause in provider.summary.causes if cause.level.is_fault]
    if broken or provider.problems or provider.stages:
        yield f"### {code(provider.name)}{' in this run' if folded else ''}"
    if provider.problems:
        yield _bullets([code(problem) for problem in provider.problems])
    if broken:
        rows = list(map(_cause_row, broken))
        table = _table(["Level", "Broken rule", "Cases", "Smallest example"], rows)
        yield _folded("Broken rules", table) if folded else table
    if stages := provider.summary.stages:
        if lines := [f"{one.workload}: {s}" for one in provider.speed for s in one.conclusions]:
            yield _bullets(lines)
        yield _stages(stages)
        yield from (_turns(row) for row in stages if len(row["turns"]) > 1)


def _cause_row(cause: Cause) -> list[str]:
    broken = cause.broken
    notes = [f"{code(broken.example_case)} {code(broken.example.message)}"]
    notes += [cause.trigger.sentence] if cause.trigger else []
    if following := [
        f"{code(one.rule)} ({one.level.upper()}, {plural(len(one.cases), 'case')})"
        for one in cause.consequences
    ]:
        notes.append(f"{cause.lead_in} {in_words(following)}.")
    level = cause.level.upper() + (" (waived)" if broken.waived else "")
    return [level, code(broken.rule), str(len(broken.cases)), "<br>".join(notes)]


def _fidelity(report: FidelityReport) -> Iterator[str]:
    yield f"### Fidelity of {code(report.name)}"
    against = f", against {code(report.reference)}" if report.reference else ""
    yield " ".join([f"{_label(report.verdict_label)}{against}.", *report.explanation])
    if text := report.result.info.deployment_text:
        yield _deployment(report.name, text)
    rows = [[row.title, row.state.word, row.figures, code(row.score.detail)] for row in report.rows]
    yield _table(["Test", "Result", "Figure (95% interval)", "Details"], rows)


def _stages(stages: Sequence[StageRow]) -> str:
    titles = [column.markdown for column in COLUMNS if column.markdown]
    rows = []
    for row in stages:
        name = code(row["stage"]) + (f" **{caveat(row)}**" if caveat(row) else "")
        figures = [column.text(row) for column in COLUMNS if column.markdown]
        rows.append([name, f"{row['requests']:,}", f"{row['failed']:,}", *figures])
    return _table(["Stage", "Requests", "Failed", *titles], rows)


def _turns(row: StageRow) -> str:
    rows = []
    for turn in row["turns"][:MOST_LINES]:
        shares = turn["cached_share"], turn["ideal_cached_share"]
        rows.append([str(turn["turn"]), number(turn["ttft_ms"]), *map(percent, shares)])
    table = _table(["Turn", "First token p50, ms", "Cached", "Ideal"], rows)
    return _folded(f"<code>{escape(row['stage'])}</code> by turn", table)


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    """Escapes each bar, which ends a cell even inside code, and the backslashes before it."""
    return re.sub(r"(\\*)\|", lambda match: f"{match[1] * 2}\\|", text)


def _bullets(lines: list[str]) -> str:
    rest = [f"and {len(lines) - MOST_LINES} more"] if len(lines) > MOST_LINES else []
    return "\n".join(f"- {line}" for line in [*lines[:MOST_LINES], *rest])


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
