"""`llmconform calibrate`: benchmarks a server whose timing is known, and prints the error."""

import argparse
import tempfile
from functools import partial

from llmconform.harness.bench.workload.units import Length
from llmconform.harness.config.options import amount, count, several

TTFT_MS = 100
TPOT_MS = 10
OUTPUT_TOKENS = 100
REQUESTS_PER_STREAM = 4


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--concurrency",
        type=several(count),
        default=[1, 64, 256],
        metavar="1,64,256",
        help="a stage for each number of streams",
    )
    add(
        "--requests",
        type=count,
        metavar="N",
        help=f"for each stage (default: {REQUESTS_PER_STREAM} a stream)",
    )
    add("--processes", type=count, default=1, metavar="N", help="load processes (default: 1)")
    add(
        "--tolerance",
        type=amount,
        metavar="MS",
        help="fail if the time to first token is further off at p99",
    )


def run(options: argparse.Namespace) -> int:
    from llmconform.harness.bench.calibration.accuracy import (
        fetch_truth,
        running_metronome,
        timing_errors,
    )
    from llmconform.harness.bench.calibration.metronome import MODEL
    from llmconform.harness.bench.runner import run_benchmark
    from llmconform.harness.bench.workload.plan import BenchPlan, Load
    from llmconform.harness.bench.workload.requests import Workload
    from llmconform.harness.config.targets import Target
    from llmconform.harness.store.run import Manifest, Run
    from llmconform.harness.store.stages import stage_rows
    from llmconform.providers.config.fields import ProviderConfig
    from llmconform.reports.terminal.bench import BenchDisplay, calibration_text

    loads = [
        Load(n, requests=options.requests or REQUESTS_PER_STREAM * n) for n in options.concurrency
    ]
    plan = BenchPlan(
        loads,
        [Workload(output_tokens=Length(OUTPUT_TOKENS, OUTPUT_TOKENS))],
        processes=options.processes,
    )
    with running_metronome(TTFT_MS, TPOT_MS) as url, tempfile.TemporaryDirectory() as scratch:
        target = Target(MODEL, ProviderConfig(url=url, model=MODEL))
        open_run = partial(Run.create, scratch, Manifest("bench", []))
        folder, stopped = run_benchmark([target], plan, open_run, BenchDisplay())
        if stopped:
            raise stopped
        truth, samples = fetch_truth(url), list(folder.rows("samples"))
        stages = [
            (row, timing_errors((s for s in samples if s["stage"] == row["stage"]), truth))
            for row in stage_rows(folder)
        ]
    print(calibration_text(stages))
    if options.tolerance is None:
        return 0
    worst = max(found.ttft_ms["p99"] or 0 for _, found in stages)
    return int(worst > options.tolerance or not all(row["valid"] for row, _ in stages))
