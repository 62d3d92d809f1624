"""What a plan may cost, before anything is sent, and keeping a stage within a token budget."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from llmconform.harness.bench.load.driver import WorkerLoad
from llmconform.harness.bench.plan import BenchPlan, Load
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.sending.tokens import input_tokens, output_limit

REQUESTS_SAMPLED = 64


class StageCost(NamedTuple):
    stage: str
    requests: int | None  # warm-up included; None when the server's speed decides
    input_tokens: float  # for each request
    output_tokens: float


def estimates(plan: BenchPlan) -> Iterator[StageCost]:
    for workload in plan.workloads:
        tokens_in, tokens_out = map(fmean, zip(*_one_round(workload), strict=True))
        if not workload.prompts:  # a synthetic prompt's length is known, and its size overstates it
            request = workload.request(0)
            around = replace(request, body={**request.body, "messages": []})
            tokens_in = workload.input_tokens.mean + input_tokens(around)
        for load in map(Load.sized, plan.loads):
            requests = load.requests and load.warmup + load.requests
            yield StageCost(WorkerLoad(load, workload).name, requests, tokens_in, tokens_out)


def affordable(share: WorkerLoad, tokens: int) -> WorkerLoad:
    """`share` with no more measured requests, perhaps none, than `tokens` can pay for."""
    load, totals = share.load, list(accumulate(map(sum, _one_round(share.workload))))
    rounds, change = divmod(max(0, tokens), totals[-1])
    most = max(0, rounds * len(totals) + bisect_right(totals, change) - load.warmup)
    return replace(share, load=replace(load, requests=min(most, load.requests or most)))


def _one_round(workload: Workload) -> Iterator[tuple[int, int]]:
    """The estimated input and the output limit of each prompt of a file, or of a sample."""
    for request in map(workload.request, range(len(workload.prompts) or REQUESTS_SAMPLED)):
        yield input_tokens(request), output_limit(request) or 0
