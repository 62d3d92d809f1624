"""Estimates the tokens that a plan will use, and keeps a stage within a budget of them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from llmconform.harness.bench.workload.plan import BenchPlan, Load, WorkerLoad
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN, input_tokens, output_limit
from llmconform.providers.core.exchange import Request, encode_json

REQUESTS_SAMPLED = 64
SCHEMA_FIELDS = ("tools", "response_format")


class StageCost(NamedTuple):
    stage: str
    requests: int | None  # warm-up included; None when the server's speed decides
    input_tokens: float  # for each request, or for all the turns of a conversation
    output_tokens: float
    unit: str


def estimates(plan: BenchPlan) -> Iterator[StageCost]:
    for workload in plan.workloads:
        sizes = list(_request_sizes(workload, cautious=False))
        for load in map(Load.sized, plan.loads):
            requests = load.requests and load.warmup + load.requests
            tokens_in, tokens_out = map(fmean, zip(*sizes[:requests], strict=True))
            unit = "conversation" if workload.multi_turn else "request"
            yield StageCost(WorkerLoad(load, workload).name, requests, tokens_in, tokens_out, unit)


def affordable(stage: WorkerLoad, tokens: int) -> WorkerLoad:
    """Returns the stage with no more measured requests, perhaps none, than `tokens` pay for."""
    load = stage.load
    totals = list(accumulate(map(sum, _request_sizes(stage.workload, cautious=True))))
    rounds, rest = divmod(max(0, tokens), totals[-1])
    most = max(0, rounds * len(totals) + bisect_right(totals, rest) - load.warmup)
    return replace(stage, load=replace(load, requests=min(most, load.requests or most)))


def _request_sizes(workload: Workload, *, cautious: bool) -> Iterator[tuple[int, int]]:
    """Yields the estimated input and the output limit of each entry of a file, or of a sample."""
    if workload.trace:
        for row in workload.trace.rows:
            yield row.input_tokens, row.output_tokens + workload.capabilities.thinking_tokens
        return
    for index in range(workload.file_entries or REQUESTS_SAMPLED):
        requests = list(workload.conversation(index).as_recorded())
        size = _synthetic_tokens if workload.is_synthetic and not cautious else input_tokens
        yield sum(map(size, requests)), sum(output_limit(request) or 0 for request in requests)


def _synthetic_tokens(request: Request) -> int:
    """Counts a synthetic prompt's words, which are tokens. Its bytes would overstate them."""
    others = {name: value for name, value in request.params.items() if name in SCHEMA_FIELDS}
    return request.encode().count(b" ") + len(encode_json(others)) // BYTES_PER_TOKEN
