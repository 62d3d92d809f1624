"""Prints a benchmark: its progress while it runs, and then a table of its stages."""

from collections.abc import Iterator, Sequence
from time import monotonic

from llmconform.harness.bench.calibration.accuracy import TimingErrors
from llmconform.harness.bench.runner import StageProgress
from llmconform.harness.bench.workload.plan import BenchPlan, WorkerLoad, estimates
from llmconform.harness.results import CaseResult
from llmconform.harness.store.stages import StageRow, load_of, problems_of
from llmconform.harness.verdict.compare_speed import length_warnings
from llmconform.harness.wording import NOTHING, listed, number, percent, plural
from llmconform.reports.model.columns import COLUMNS, Column
from llmconform.reports.model.escaping import one_line
from llmconform.reports.model.loads import shared_notes, stage_text
from llmconform.reports.model.speed import reliability_text
from llmconform.reports.terminal.screen import (
    BOLD,
    DIM,
    RED,
    LiveLine,
    aligned,
    paint,
    token_estimate,
)

LIVE_SECONDS = 0.25  # between updates on a terminal
LOG_SECONDS = 15  # between updates in a log
UNSUPPORTED = "?"  # after a percentile of too few samples
ESTIMATED = "~"  # before a figure from estimated token counts
MOST_TURNS = 10  # rows in a table by turn


class BenchDisplay(LiveLine):
    """Shows a status line while a stage runs, and a line that stays when it ends."""

    def __init__(self) -> None:
        super().__init__()
        self._shown = monotonic()

    def begins(self, plan: BenchPlan) -> None:
        for remark in _file_remarks(plan):
            self.keep(remark)

    def sending(self, label: str, worker_load: WorkerLoad, progress: StageProgress) -> None:
        if monotonic() - self._shown < (LIVE_SECONDS if self.on_terminal else LOG_SECONDS):
            return
        self._shown = monotonic()
        load = worker_load.load
        is_known = not (load.duration or worker_load.workload.multi_turn)
        of = f" of {load.warmup + load.requests:,}" if load.requests and is_known else ""
        text = (
            f"{worker_load.name}: {progress.finished:,}{of} done, {progress.failed:,} failed, "
            f"{progress.in_flight:,} in flight, {progress.seconds:.0f} s ({label})"
        )
        self.update(self.fit(one_line(text)))

    def finished(self, result: CaseResult, row: StageRow | None) -> None:
        text = f"{result.outcome}: {result.reason}"
        if row:
            text = (
                f"{plural(row['requests'], 'request')} in {number(row['seconds'])} s, "
                f"{row['failed']:,} failed, median first token {number(row['ttft_ms']['p50'])} ms, "
                f"{number(row['output_tokens_per_s'])} tokens/s"
            )
            text += "" if row["valid"] else ", invalid"
        self.keep(one_line(f"{result.target} {result.stage}: {text}"))
        self._shown = monotonic()


def stages_text(rows: Sequence[StageRow]) -> str:
    lines, workloads = [], [row["workload"] for row in rows]
    for target in dict.fromkeys(row["target"] for row in rows):
        own = sorted((row for row in rows if row["target"] == target), key=load_of)
        own.sort(key=lambda row: workloads.index(row["workload"]))
        lines += ["", paint(one_line(target), BOLD), *_table(own), _key(own[-1]), *_remarks(own)]
        lines += [line for row in own for line in _turn_table(row)]
    if any(UNSUPPORTED in cell for row in rows for cell in _cells(row)):
        lines += [
            "",
            f"{UNSUPPORTED} marks a percentile that rests on too few requests to be trusted.",
        ]
    return "\n".join([*lines, *map(one_line, length_warnings(rows))])


def _key(row: StageRow) -> str:
    return paint(f"  {row['stage']} stands for {stage_text(row)}.", DIM)


def _file_remarks(plan: BenchPlan) -> list[str]:
    return [one_line(remark) for workload in plan.workloads for remark in workload.remarks]


def dry_run_text(plan: BenchPlan, labels: Sequence[str]) -> str:
    lines = _file_remarks(plan)
    stages = list(estimates(plan))
    for stage, requests, tokens_in, tokens_out, unit in stages:
        count = plural(requests, unit) if requests else f"as many {unit}s as time allows"
        lines.append(f"{stage}: {count}, each of {token_estimate(tokens_in, tokens_out)}.")
    total_in = sum((stage.requests or 0) * stage.input_tokens for stage in stages)
    total_out = sum((stage.requests or 0) * stage.output_tokens for stage in stages)
    for label in labels:
        total = token_estimate(total_in, total_out)
        if (price := plan.price(label)) and (cost := price.of(total_in, total_out, 0)):
            total += f", costing up to {number(cost)}"
        if plan.find_rate or not all(stage.requests for stage in stages):
            total = "the total depends on the provider's speed"
        cap = "" if plan.budget is None else f"; --budget stops it at {plan.budget:,} tokens"
        lines.append(f"{one_line(label)}: {total}{cap}.")
    return "\n".join([*lines, "Nothing was sent. A warm-up request and unseen thinking are extra."])


def calibration_text(stages: Sequence[tuple[StageRow, TimingErrors]]) -> str:
    table = [
        [
            "",
            "first token error ms",
            "",
            "",
            "per token error %",
            "",
            "client lag",
            "CPU µs a chunk",
            "",
        ],
        ["streams", "p50", "p99", "max", "p50", "p99", "ms p99", "timed", "judging"],
    ]
    for row, (ttft, tpot) in stages:
        client = row["client"]
        errors = [ttft["p50"], ttft["p99"], ttft["max"], tpot["p50"], tpot["p99"]]
        costs = [client["cpu_us_per_chunk"], client["judging_us_per_chunk"]]
        figures = [*errors, client["lag_ms"]["p99"], *costs]
        table.append([f"{row['concurrency']:,}", *map(number, figures)])
    rows = [row for row, _ in stages]
    method = (
        "Each request is compared with the server's own note of when it sent its tokens. "
        f"Reads were timed by the {rows[0]['client']['clock']}."
    )
    return "\n".join(["", *aligned(table), *_remarks(rows), "", method])


def _table(rows: Sequence[StageRow]) -> list[str]:
    """Returns the table of stages, without the columns in which no stage has a figure."""
    titles = ["stage", "ok", *(column.terminal for column in COLUMNS if column.terminal)]
    heads = [title.rpartition("\n") for title in titles]
    table = [[head[0] for head in heads], [head[2] for head in heads], *map(_cells, rows)]
    shown = [cells for cells in zip(*table, strict=True) if set(cells[2:]) != {NOTHING}]
    return aligned(list(zip(*shown, strict=True)))


def _cells(row: StageRow) -> list[str]:
    return [
        row["stage"] + ("" if row["valid"] else " (invalid)"),
        f"{row['requests'] - row['failed']:,}/{row['requests']:,}",
        *(_cell(column, row) for column in COLUMNS if column.terminal),
    ]


def _cell(column: Column, row: StageRow) -> str:
    value = column.value(row)
    if not column.applies_to(row):
        return NOTHING
    text = column.text(row)
    if column.percentile and value is not None:
        text = f"{value:.1f}" if 100 <= value < 1000 else text
        text += UNSUPPORTED if column.percentile in column.spread(row)["unsupported"] else ""
    return ESTIMATED + text if column.estimable and row["tokens_estimated"] else text


def _turn_table(row: StageRow) -> list[str]:
    turns = row["turns"]
    if len(turns) < 2:
        return []
    table = [
        [
            f"{row['stage']} by turn",
            "ok",
            "input tokens",
            "first token ms",
            "cached",
            "perfect cache",
        ]
    ]
    for turn in turns if len(turns) <= MOST_TURNS else [*turns[: MOST_TURNS - 1], turns[-1]]:
        counts = f"{turn['turn']}", f"{turn['requests']:,}", f"{turn['input_tokens']:,.0f}"
        shares = turn["cached_share"], turn["ideal_cached_share"]
        table.append([*counts, number(turn["ttft_ms"]), *map(percent, shares)])
    return ["", *aligned(table)]


def _remarks(rows: Sequence[StageRow]) -> Iterator[str]:
    for row in rows:
        if not row["valid"]:
            verdict = paint(f"{row['stage']} is invalid.", RED)
            yield f"  {verdict} {one_line(problems_of(row))}"
        if row["errors"]:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in row["errors"].items())
            yield f"  {row['stage']}: errors: {kinds}."
        if rate := row["reliability"]:
            yield f"  {row['stage']}: {reliability_text(rate)}"
    for alike, notes in shared_notes(rows):
        stages = listed([row["stage"] for row in alike])
        yield from (f"  {stages}: {one_line(note)}" for note in notes)
