"""How long a large report takes and how big it is; and how often the gate is right.

Run from the repository: python -m benchmarks.report
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.verdict.compare_speed import Limits, speed_changes
from tests.support.commands import llmconform
from tests.support.runs import add_stage, simulated_run, simulated_stage

PROVIDERS, STREAMS, REQUESTS_A_STAGE = 10, (1, 4, 16, 64, 256), 2000
MOST_SECONDS, MOST_MEGABYTES = 20, 10
# Each provider has them all: about as many broken rules as the worst real servers.
FAULTS = (
    "stream-role-repeated,stream-chunk-id-changes,stream-created-changes,sse-done-missing,"
    "tools-choice-named-ignored,tools-choice-none-ignored,tools-id-empty,tools-type-missing,"
    "tools-finish-reason-stop,tools-parallel-false-ignored,structured-bounds-ignored,"
    "params-n-ignored,params-logprobs-null,params-stop-ignored,params-logit-bias-ignored,"
    "errors-500-for-bad-request,usage-total-not-sum,usage-chunk-unrequested,"
    "embeddings-base64-ignored,embeddings-dimensions-ignored,models-required-fields-missing"
)
PAIRS = 1000
SIMULATIONS = {  # the options of both runs, and the gate's limits
    "200 requests, scatter 20%, drift 2%": ({}, Limits()),
    "50 requests, scatter 20%, drift 2%": ({"requests": 50}, Limits()),
    "20 requests, scatter 5%, drift 2%": ({"requests": 20, "scatter": 0.05}, Limits()),
    "200 requests, scatter 20%, drift 5%": ({"drift": 0.05}, Limits()),
    "the same, with --noise 5": ({"drift": 0.05}, Limits(noise=0.05)),
}
SLOWDOWNS = {"none": {}, "all 20%": {"ttft": 1.2, "tpot": 1.2}, "first token 20%": {"ttft": 1.2}}


def make_runs(folder: Path) -> None:
    """A full check and a benchmark for each provider."""
    labels = [f"provider-{number}" for number in range(PROVIDERS)]
    providers = [f"--provider={label}=scripted:{FAULTS}" for label in labels]
    checked = llmconform("check", *providers, "--out", folder / "check", timeout=900)
    assert checked.returncode == 1, checked.stderr
    targets = [TargetInfo(label, "scripted", "scripted") for label in labels]
    bench, draw = Run.create(folder / "bench", Manifest("bench", targets)), random.Random(0)
    for label in labels:
        for streams in STREAMS:
            add_stage(bench, label, simulated_stage(draw, streams, REQUESTS_A_STAGE))
    bench.finish()


def measure_report() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_runs(folder)
        began = time.perf_counter()
        rows = sum(1 for file in folder.glob("*/*.jsonl") for _ in map(json.loads, file.open("rb")))
        parsing, began = time.perf_counter() - began, time.perf_counter()
        built = llmconform("report", "check", "bench", "--out", "report.html", cwd=folder)
        seconds = time.perf_counter() - began
        assert built.returncode == 0, built.stderr
        page = (folder / "report.html").read_bytes()
    requests, findings = PROVIDERS * len(STREAMS) * REQUESTS_A_STAGE, page.count(b'"finding"')
    print(f"{PROVIDERS} providers, {findings} findings, {requests:,} benchmark requests")
    print(f"  only parsing the {rows:,} rows: {parsing:.1f} s, on {os.cpu_count()} cores")
    print(f"  llmconform report: {seconds:.1f} s, {len(page) / 1e6:.1f} MB")
    return seconds < MOST_SECONDS and len(page) < MOST_MEGABYTES * 1e6


def simulate_gate() -> None:
    print(f"\nHow many of {PAIRS:,} pairs of runs fail the gate, by slowdown")
    print(f"{'':38}", *(f"{name:>16}" for name in SLOWDOWNS))
    for name, (options, limits) in SIMULATIONS.items():
        draw, failures = random.Random(1), dict.fromkeys(SLOWDOWNS, 0)
        for _ in range(PAIRS):
            baseline = simulated_run(draw, **options)
            for slowdown, factors in SLOWDOWNS.items():
                pairs = list(zip(baseline, simulated_run(draw, **options, **factors), strict=True))
                failures[slowdown] += any(c.regressed for c in speed_changes(pairs, limits))
        print(f"{name:38}", *(f"{count:16}" for count in failures.values()))


if __name__ == "__main__":
    met = measure_report()
    simulate_gate()
    raise SystemExit(0 if met else "The report missed its target.")
