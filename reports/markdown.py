"""Writes Markdown for pull requests. A provider's words appear only as code, which is inert."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import chain

from llmconform.harness.store.run import Run, Section, worst_baseline
from llmconform.harness.store.stages import StageRow
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.compare import Comparison
from llmconform.harness.verdict.compare_sections import sections_by_target
from llmconform.harness.verdict.reasons import BASELINE_VERDICTS
from llmconform.harness.wording import capitalised, in_words, number, percent, plural
from llmconform.reports.model.clients import ClientCell, client_table
from llmconform.reports.model.columns import COLUMNS
from llmconform.reports.model.escaping import code, markdown_table
from llmconform.reports.model.features import State
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.loads import stage_text
from llmconform.reports.model.overview import Server, comparisons, servers_of
from llmconform.reports.model.providers import (
    CLIENT_LABELS,
    EFFECTS,
    ProviderReport,
    join_by_label,
    read_sources,
)
from llmconform.reports.model.puppets import Result, puppet_matrix
from llmconform.reports.model.speed import caveat

ICONS = {"good": "✅", "warn": "⚠️", "bad": "❌", "unknown": "❓", "note": "ℹ️", "quiet": "➖"}
LEVELS = "A MUST is a fault: a client breaks or gets a wrong result. A SHOULD is a warning."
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
    blocks = ["## llmconform", "<!-- Made by llmconform. -->"]
    if comparison:
        blocks += _comparison(comparison.exit_status, sections_by_target(comparison))
    elif stored := [(provider.name, one) for provider in providers for one in provider.baselines]:
        status = worst_baseline(one for _, one in stored).status
        blocks += _comparison(status, [(name, one.sections) for name, one in stored])
    servers = servers_of(providers, fidelity)
    if providers[1:] and (matrix := puppet_matrix(providers)):
        rows = [[code(name), *map(_puppet_cell, cells)] for name, cells in matrix.rows.items()]
        heads = ["Model family", *map(code, matrix.engines)]
        blocks += [matrix.conclusion, markdown_table(heads, rows)]
    blocks += comparisons(servers)
    for server in servers:
        blocks += _overview(server)
    if not servers:
        blocks.append("No request was judged.")
    if clients := client_table(providers):
        rows = [[f"{c.title} ({c.basis})", *map(_client, c.cells.values())] for c in clients]
        blocks.append(
            _folded(
                "Why each client works or fails",
                markdown_table(["Client", *map(code, clients[0].cells)], rows),
            )
        )
    for report in fidelity:
        blocks += _fidelity(report)
    for provider in providers:
        blocks += _details(provider)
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
        for title, lines, blocks, _ in sections:
            body = _bullets([code(line) for line in lines])
            yield f"**{title}**\n\n{body}" if blocks else _folded(f"{title} ({len(lines)})", body)


def _overview(server: Server) -> Iterator[str]:
    yield f"### {code(server.name)}: {_label(server.state)}"
    deployments = [f"Deployment: {code(text)}." for text in server.deployments]
    models = [f"Model: {', '.join(map(code, server.models))}."] if server.models else []
    yield from filter(None, [" ".join([*deployments, *models]), server.headline, *server.problems])
    if faults := server.worst_faults:
        yield "\n".join(f"{n}. **{one.title}.** {one.detail}" for n, one in enumerate(faults, 1))
    if statements := [*server.statements, *server.api_statements]:
        yield _bullets([f"**{one.label}:** {one.text}" for one in statements])


def _puppet_cell(results: Sequence[Result]) -> str:
    lines = ([f"{one.api} {_label(one.state)}".strip(), *one.damage, one.note] for one in results)
    return "<br>".join(filter(None, chain.from_iterable(lines))) or "not run"


def _label(state: State) -> str:
    return f"{ICONS[state.tone]} **{state.word}**"


def _client(cell: ClientCell | None) -> str:
    if cell is None:
        return ""
    client = cell.verdict
    reasons = [
        f"{EFFECTS[one.effect]} {code(one.finding.rule)}: {one.how}" for one in client.issues
    ]
    reasons += map(code, filter(None, [client.blocker, *map(str, client.unknowns)]))
    return "<br>".join([_label(CLIENT_LABELS[client.status]), *reasons])


def _details(provider: ProviderReport) -> Iterator[str]:
    findings = [cause for cause in provider.summary.causes if cause.level.is_fault]
    stages = [row for speed in provider.speed for row in speed.rows]
    if findings or stages:
        yield f"#### Details of {code(provider.title)}"
    if findings:
        heads = ["Level", "What went wrong", "Cases", "Smallest example"]
        table = f"{LEVELS}\n\n{markdown_table(heads, list(map(_cause_row, findings)))}"
        yield _folded(plural(len(findings), "finding"), table)
    if stages:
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
    return [
        level,
        f"{broken.title}<br>{code(broken.name)}",
        str(len(broken.cases)),
        "<br>".join(notes),
    ]


def _fidelity(report: FidelityReport) -> Iterator[str]:
    yield f"#### Fidelity tests of {code(report.name)}"
    rows = [[row.title, row.state.word, row.figures, code(row.score.detail)] for row in report.rows]
    yield markdown_table(["Test", "Result", "Figure (95% interval)", "Details"], rows)


def _stages(stages: Sequence[StageRow]) -> str:
    columns = [one for one in COLUMNS if one.markdown and any(map(one.applies_to, stages))]
    rows = []
    for row in stages:
        name = capitalised(stage_text(row)) + (f" **({caveat(row)})**" if caveat(row) else "")
        figures = [column.text(row) for column in columns]
        rows.append([name, f"{row['requests']:,}", f"{row['failed']:,}", *figures])
    return markdown_table(
        ["Load", "Requests", "Failed", *(one.markdown or "" for one in columns)], rows
    )


def _turns(row: StageRow) -> str:
    rows = []
    for turn in row["turns"][:MOST_LINES]:
        shares = turn["cached_share"], turn["ideal_cached_share"]
        rows.append([str(turn["turn"]), number(turn["ttft_ms"]), *map(percent, shares)])
    table = markdown_table(
        ["Turn", "First token, median ms", "Cached", "With a perfect cache"], rows
    )
    return _folded(f"By turn: {escape(stage_text(row))}", table)


def _bullets(lines: list[str]) -> str:
    rest = [f"and {len(lines) - MOST_LINES} more"] if len(lines) > MOST_LINES else []
    return "\n".join(f"- {line}" for line in [*lines[:MOST_LINES], *rest])


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
