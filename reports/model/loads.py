"""Puts a benchmark's workloads, loads and latency targets into words."""

from collections import defaultdict
from collections.abc import Sequence

from llmconform.harness.store.run import BenchSettings
from llmconform.harness.store.stages import StageRow
from llmconform.harness.wording import in_words

KINDS = {
    "text": "text",
    "file": "your own prompts",
    "tools": "tool calls",
    "structured": "JSON output",
    "completions": "legacy completions",
    "embeddings": "embeddings",
    "trace": "a trace",
}
TARGETS = {
    "ttft": "first token",
    "first_answer": "first token of the answer",
    "tpot": "each later token",
    "latency": "whole reply",
}


def rounded(rate: float) -> str:
    """Formats a rate to three significant figures, without trailing zeros."""
    return f"{float(f'{rate:.3g}'):,g}"


def has_turns(workload: str) -> bool:
    return "turns" in workload.split("-")


def workload_text(workload: str) -> str:
    """Returns text such as `tool calls in conversations`, for the workload `tools-turns`."""
    kind, *rest = workload.split("-")
    text = KINDS.get(kind, kind)
    if has_turns(workload):
        text = "conversations" if kind == "text" else f"{text} in conversations"
    lengths = [int(part[2:]) for part in rest if part[2:].isdigit()]
    return f"{text}, {lengths[0]:,} tokens in" if lengths else text


def rate_text(rate: float, workload: str) -> str:
    """Returns a rate with its unit. In a workload of conversations, it counts those."""
    unit = "new conversation" if has_turns(workload) else "request"
    return f"{rounded(rate)} {unit}{'' if rate == 1 else 's'} a second"


def load_text(row: StageRow) -> str:
    """Returns text such as `16 concurrent requests`, for the stage `c16`."""
    if streams := row["concurrency"]:
        unit = "conversation" if has_turns(row["workload"]) else "request"
        return f"one {unit} at a time" if streams == 1 else f"{streams:,} concurrent {unit}s"
    if row["mode"] == "trace":
        speed = row["stage"].rpartition("x")[2]
        return "the trace's own pace" if speed == "1" else f"{speed} times the trace's pace"
    spacing = {"poisson": " on average", "bursty": " in bursts"}.get(row["mode"], "")
    return rate_text(row["rate"] or 0, row["workload"]) + spacing


def at_load(row: StageRow) -> str:
    return f"{'with' if row['concurrency'] == 1 else 'at'} {load_text(row)}"


def stage_text(row: StageRow) -> str:
    """Returns a stage's load, after its workload unless that is plain text."""
    if row["workload"] in ("text", "file", "trace", "text-turns"):
        return load_text(row)
    return f"{workload_text(row['workload'])}, {load_text(row)}"


def targets_text(settings: BenchSettings) -> str:
    """Returns text such as `first token within 400 ms, for 90% of requests`, or "" if unknown."""
    slo, attainment = settings.get("slo", {}), settings.get("attainment")
    limits = [f"{TARGETS.get(name, name)} within {ms:,g} ms" for name, ms in slo.items()]
    return (
        f"{in_words(limits)}, for {100 * attainment:g}% of requests" if slo and attainment else ""
    )


def shared_notes(rows: Sequence[StageRow]) -> list[tuple[list[StageRow], list[str]]]:
    """Returns each group of stages with the notes that they share, so that each is said once."""
    notes = defaultdict(list)
    for note in dict.fromkeys(note for row in rows for note in row["notes"]):
        notes[tuple(index for index, row in enumerate(rows) if note in row["notes"])].append(note)
    return [([rows[index] for index in indexes], own) for indexes, own in notes.items()]
