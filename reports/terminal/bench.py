"""A benchmark in the terminal: progress while it goes, then a table of its stages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from time import monotonic

from llmconform.harness.bench.budget import estimates
from llmconform.harness.bench.calibration.accuracy import TimingErrors
from llmconform.harness.bench.stage_runner import StageProgress
from llmconform.harness.bench.workload.plan import BenchPlan, WorkerLoad
from llmconform.harness.compare.speed import length_warnings
from llmconform.harness.results import CaseResult
from llmconform.harness.stats import Spread
from llmconform.harness.store.run import BenchSettings
from llmconform.harness.store.stages import StageRow, problems_of
from llmconform.harness.wording import NOTHING, listed, number, percent, plural
from llmconform.reports.model.speed import speed_answers
from llmconform.reports.terminal.screen import BOLD, RED, LiveLine, aligned, paint
from llmconform.reports.text.escaping import one_line

LIVE_SECONDS, LOG_SECONDS = 0.25, 15  # between updates on a terminal, and in a log
UNSUPPORTED = "?"
ESTIMATED = "~"
MOST_TURNS = 10


class BenchDisplay:
    """One line that changes on a terminal, and a line that stays for each finished stage."""

    def __init__(self) -> None:
        self._line = LiveLine()
        self._shown = monotonic()

    def begins(self, plan: BenchPlan) -> None:
        for remark in _file_remarks(plan):
            self._line.keep(remark)

    def sending(self, label: str, share: WorkerLoad, pulse: StageProgress) -> None:
        load = share.load
        is_known = not (load.duration or share.workload.multi_turn)
        of = f" of {load.warmup + load.requests:,}" if load.requests and is_known else ""
        self._update(
            f"{share.name}: {pulse.finished:,}{of} done, {pulse.failed:,} failed, "
            f"{pulse.in_flight:,} in flight, {pulse.seconds:.0f} s ({label})"
        )

    def finished(self, result: CaseResult, row: StageRow | None) -> None:
        news = f"{result.outcome}: {result.reason}"
        if row:
            news = (
                f"{plural(row['requests'], 'request')} in {number(row['seconds'])} s, "
                f"{row['failed']:,} failed, median TTFT {number(row['ttft_ms']['p50'])} ms, "
                f"{number(row['output_tokens_per_s'])} tokens/s"
            )
            news += "" if row["valid"] else ", invalid"
        line = one_line(f"{result.target} {result.stage}: {news}")
        self._line.keep(line)
        self._shown = monotonic()

    def _update(self, text: str) -> None:
        if monotonic() - self._shown < (LIVE_SECONDS if self._line.on_terminal else LOG_SECONDS):
            return
        self._shown = monotonic()
        self._line.show(self._line.fit(one_line(text)))


def stages_text(rows: Sequence[StageRow], settings: BenchSettings) -> str:
    by_target: defaultdict[str, list[StageRow]] = defaultdict(list)
    for row in rows:
        by_target[row["target"]].append(row)
    lines = []
    for target, own in by_target.items():
        lines += ["", paint(one_line(target), BOLD), *_table(own), *_remarks(own)]
        answers = speed_answers(own, settings)
        lines += [f"  {one.workload}: {one.targets_met}" for one in answers if one.targets_met]
        lines += [line for row in own for line in _turn_table(row)]
    if any(UNSUPPORTED in cell for row in rows for cell in _cells(row).values()):
        lines += ["", f"{UNSUPPORTED} marks a percentile that the sample is too small to bound."]
    return "\n".join([*lines, *map(one_line, length_warnings(rows))])


def _file_remarks(plan: BenchPlan) -> list[str]:
    return [one_line(remark) for workload in plan.workloads for remark in workload.remarks]


def dry_run_text(plan: BenchPlan, labels: Sequence[str]) -> str:
    lines = _file_remarks(plan)
    stages = list(estimates(plan))
    for stage, requests, tokens_in, tokens_out, unit in stages:
        count = plural(requests, unit) if requests else f"as many {unit}s as time allows"
        lines.append(
            f"{stage}: {count}, each of about {tokens_in:,.0f} input tokens "
            f"and up to {tokens_out:,.0f} output tokens."
        )
    total_in = sum((stage.requests or 0) * stage.input_tokens for stage in stages)
    total_out = sum((stage.requests or 0) * stage.output_tokens for stage in stages)
    for label in labels:
        total = f"about {total_in:,.0f} input tokens and up to {total_out:,.0f} output tokens"
        if (price := plan.price(label)) and (cost := price.of(total_in, total_out, 0)):
            total += f", costing up to {number(cost)}"
        if plan.find_rate or not all(stage.requests for stage in stages):
            total = "the total depends on the provider's speed"
        cap = "" if plan.budget is None else f"; --budget stops it at {plan.budget:,} tokens"
        lines.append(f"{one_line(label)}: {total}{cap}.")
    return "\n".join([*lines, "Nothing was sent. A warm-up request and unseen thinking are extra."])


def calibration_text(stages: Sequence[tuple[StageRow, TimingErrors]]) -> str:
    table = [
        ["", "TTFT error ms", "", "", "TPOT error %", "", "client lag", "CPU µs a chunk", ""],
        ["streams", "p50", "p99", "max", "p50", "p99", "ms p99", "timed", "judging"],
    ]
    for row, (ttft, tpot) in stages:
        client = row["client"]
        figures = [ttft["p50"], ttft["p99"], ttft["max"], tpot["p50"], tpot["p99"]]
        costs = [
            client["lag_ms"]["p99"],
            client["cpu_us_per_chunk"],
            client["judging_us_per_chunk"],
        ]
        table.append([f"{row['concurrency']:,}", *map(number, figures + costs)])
    rows = [row for row, _ in stages]
    method = (
        "Each request is compared with the server's own note of when it sent its tokens. "
        f"Reads were timed by the {rows[0]['client']['clock']}."
    )
    return "\n".join(["", *aligned(table), *_remarks(rows), "", method])


def _table(rows: Sequence[StageRow]) -> list[str]:
    cells = [_cells(row) for row in rows]
    shown = [title for title in cells[0] if any(row[title] != NOTHING for row in cells)]
    heads = [title.rpartition("|") for title in shown]
    body = [[row[title] for title in shown] for row in cells]
    return aligned([[head[0] for head in heads], [head[2] for head in heads], *body])


def _turn_table(row: StageRow) -> list[str]:
    turns = row["turns"]
    if len(turns) < 2:
        return []
    table = [[f"{row['stage']} by turn", "ok", "input tokens", "TTFT ms p50", "cached", "ideal"]]
    for turn in turns if len(turns) <= MOST_TURNS else [*turns[: MOST_TURNS - 1], turns[-1]]:
        counts = f"{turn['turn']}", f"{turn['requests']:,}", f"{turn['input_tokens']:,.0f}"
        shares = turn["cached_share"], turn["ideal_cached_share"]
        table.append([*counts, number(turn["ttft_ms"]), *map(percent, shares)])
    return ["", *aligned(table)]


def _cells(row: StageRow) -> dict[str, str]:
    """By title, whose two lines a bar divides. A column of NOTHING is left out."""
    rough = ESTIMATED if row["tokens_estimated"] else ""
    generates = row["output_tokens"] != 0
    thinks = row["first_answer_ms"]["mean"] != row["ttft_ms"]["mean"]
    return {
        "stage": row["stage"] + ("" if row["valid"] else " (invalid)"),
        "ok": f"{row['requests'] - row['failed']:,}/{row['requests']:,}",
        "TTFT ms|p50": _percentile(row["ttft_ms"], "p50"),
        "|p90": _percentile(row["ttft_ms"], "p90"),
        "|p99": _percentile(row["ttft_ms"], "p99"),
        "answer|ms p50": _percentile(row["first_answer_ms"], "p50") if thinks else NOTHING,
        "TPOT ms|p50": _percentile(row["tpot_ms"], "p50", rough),
        " |p99": _percentile(row["tpot_ms"], "p99", rough),
        "latency|ms p50": _percentile(row["latency_ms"], "p50"),
        "tokens|each": rough + number(row["output_tokens"]) if generates else NOTHING,
        "tokens/s": rough + number(row["output_tokens_per_s"]) if generates else NOTHING,
        "input|tokens/s": NOTHING if generates else number(row["input_tokens_per_s"]),
        "cached": percent(row["cached_share"]),
        "ideal": percent(row["ideal_cached_share"]),
        "req/s": number(row["requests_per_s"]),
        "good|req/s": number(row["goodput_per_s"]),
        "SLO|met": percent(row["slo_met"]),
        "cost a|M out": number(row["cost_per_million_output_tokens"]),
    }


def _percentile(figures: Spread, name: str, prefix: str = "") -> str:
    if not figures["n"]:
        return NOTHING
    value: float = figures[name]  # type: ignore[literal-required]
    text = f"{value:.1f}" if 100 <= value < 1000 else number(value)
    return prefix + text + (UNSUPPORTED if name in figures["unsupported"] else "")


def _remarks(rows: Sequence[StageRow]) -> Iterator[str]:
    stages_by_note: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        if not row["valid"]:
            verdict = paint(f"{row['stage']} is invalid.", RED)
            yield f"  {verdict} {one_line(problems_of(row))}"
        if row["errors"]:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in row["errors"].items())
            yield f"  {row['stage']}: errors: {kinds}."
        for note in row["notes"]:
            stages_by_note[note].append(row["stage"])
    for note, stages in stages_by_note.items():
        yield f"  {listed(stages)}: {one_line(note)}"
