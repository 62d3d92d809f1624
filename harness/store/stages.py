"""A benchmark in its run folder: a row for each stage, with its requests' timings."""

from collections import defaultdict
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

from llmconform.harness.proof import enough_answered
from llmconform.harness.stats import Spread
from llmconform.harness.store.run import Run
from llmconform.providers.errors import SetupError

Duration = Literal["ttft_ms", "tpot_ms", "latency_ms"]


class ClientFigures(TypedDict):
    """What a stage cost the client, and how late the client ran."""

    lag_ms: Spread
    send_lag_ms: Spread
    cpu_share: float
    cpu_us_per_chunk: float | None
    judging_us_per_chunk: float | None
    clock: str
    workers: int
    lost_workers: int


class Goodput(TypedDict):
    """All None without latency targets."""

    goodput_per_s: float | None
    slo_met: float | None
    meets_slo: bool | None


class Cost(TypedDict):
    """Both None without a price."""

    cost: float | None
    cost_per_million_output_tokens: float | None


class StageRow(Goodput, Cost):
    """A row of the `stages` table. A column that older runs lack must be `NotRequired`."""

    target: str
    stage: str
    workload: str
    mode: str
    concurrency: int | None
    rate: float | None
    requests: int
    failed: int
    errors: dict[str, int]
    ttft_ms: Spread
    first_answer_ms: Spread
    tpot_ms: Spread
    latency_ms: Spread
    gap_ms: Spread
    requests_per_s: float
    output_tokens_per_s: float
    input_tokens: float | None
    output_tokens: float | None
    cached_tokens: float | None
    asked_input_tokens: int | None
    asked_output_tokens: int
    tokens_estimated: bool
    started: float
    seconds: float
    steady: bool
    achieved_concurrency: float
    peak_concurrency: int
    client: ClientFigures
    valid: bool
    problems: list[str]
    notes: list[str]
    slo_in_doubt: NotRequired[bool]  # whether the client or the account may have set `meets_slo`


def load_of(row: StageRow) -> float:
    """Its streams, or else its rate."""
    return row["concurrency"] or row["rate"] or 0


def mostly_served(row: StageRow) -> bool:
    return enough_answered(row["requests"] - row["failed"], row["requests"])


class SampleTimes(NamedTuple):
    start_s: float
    ttft_ms: float | None
    tpot_ms: float | None
    latency_ms: float | None


class StoredStage(NamedTuple):
    row: StageRow
    samples: list[SampleTimes]  # the requests that succeeded, in the order sent

    def values(self, column: str) -> list[float]:
        return [value for sample in self.samples if (value := getattr(sample, column)) is not None]


def stage_rows(run: Run) -> list[StageRow]:
    rows = list(run.rows("stages"))
    for row in rows:
        if missing := StageRow.__required_keys__.difference(row):
            raise _damaged(run, KeyError(min(missing)))
    return cast(list[StageRow], rows)


def read_stages(run: Run) -> defaultdict[str, dict[str, StoredStage]]:
    """By target, and then by the stage's name."""
    stages: defaultdict[str, dict[str, StoredStage]] = defaultdict(dict)
    try:
        for figures in stage_rows(run):
            stages[figures["target"]][figures["stage"]] = StoredStage(figures, [])
        for row in run.rows("samples"):
            stage = stages[row["target"]].get(row["stage"])  # an interrupted stage has no row
            if stage and not row["error"]:
                stage.samples.append(SampleTimes(*(row[column] for column in SampleTimes._fields)))
    except (KeyError, TypeError) as error:
        raise _damaged(run, error) from error
    for by_name in stages.values():
        for stage in by_name.values():
            stage.samples.sort(key=lambda sample: sample.start_s)
    return stages


def _damaged(run: Run, error: Exception) -> SetupError:
    return SetupError(f"The benchmark tables of {run.path} are damaged: {error!r}.")
