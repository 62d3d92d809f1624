"""Reads a benchmark back from its run folder: each stage, with its requests' timings."""

from collections import defaultdict
from typing import NamedTuple

from llmconform.harness.bench.rate_search import Row
from llmconform.harness.store.run import Run
from llmconform.providers.errors import SetupError

STAGE_COLUMNS = {
    *("target", "stage", "workload", "mode", "concurrency", "rate", "valid", "problems", "notes"),
    *("requests", "failed", "errors", "ttft_ms", "tpot_ms", "latency_ms", "requests_per_s"),
    *("output_tokens_per_s", "input_tokens", "output_tokens", "tokens_estimated", "meets_slo"),
    *("first_answer_ms", "gap_ms", "goodput_per_s", "cost_per_million_output_tokens"),
}


class SampleTimes(NamedTuple):
    start_s: float
    ttft_ms: float | None
    tpot_ms: float | None
    latency_ms: float | None


class StoredStage(NamedTuple):
    row: Row
    samples: list[SampleTimes]  # the requests that succeeded, in the order sent

    def values(self, column: str) -> list[float]:
        return [value for sample in self.samples if (value := getattr(sample, column)) is not None]


def read_stages(run: Run) -> defaultdict[str, dict[str, StoredStage]]:
    """By target, and then by the stage's name."""
    stages: defaultdict[str, dict[str, StoredStage]] = defaultdict(dict)
    try:
        for row in run.rows("stages"):
            if missing := STAGE_COLUMNS - row.keys():
                raise KeyError(min(missing))
            stages[row["target"]][row["stage"]] = StoredStage(row, [])
        for row in run.rows("samples"):
            stage = stages[row["target"]].get(row["stage"])  # an interrupted stage has no row
            if stage and not row["error"]:
                stage.samples.append(SampleTimes(*(row[column] for column in SampleTimes._fields)))
    except (KeyError, TypeError) as error:
        raise SetupError(f"The benchmark tables of {run.path} are damaged: {error!r}.") from error
    for by_name in stages.values():
        for stage in by_name.values():
            stage.samples.sort(key=lambda sample: sample.start_s)
    return stages
