"""What a plan may cost, before anything is sent, and keeping a stage within a token budget."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from llmconform.harness.bench.load import Share
from llmconform.harness.bench.plan import Load, Plan
from llmconform.harness.bench.workloads import Workload

REQUESTS_SAMPLED = 64


class Estimate(NamedTuple):
    stage: str
    requests: int | None  # warm-up included; None when the server's speed decides
    input_tokens: float  # for each request
    output_tokens: float


def estimates(plan: Plan) -> Iterator[Estimate]:
    for workload in plan.workloads:
        tokens_in, tokens_out = _tokens_a_request(workload)
        for load in map(Load.sized, plan.loads):
            requests = load.requests and load.warmup + load.requests
            yield Estimate(Share(load, workload).name, requests, tokens_in, tokens_out)


def affordable(share: Share, tokens: int) -> Share:
    """`share` with no more measured requests, perhaps none, than `tokens` can pay for."""
    load = share.load
    most = max(0, int(tokens // sum(_tokens_a_request(share.workload))) - load.warmup)
    return replace(share, load=replace(load, requests=min(most, load.requests or most)))


def _tokens_a_request(workload: Workload) -> tuple[float, float]:
    indices = range(len(workload.prompts) or REQUESTS_SAMPLED)
    tokens_in, tokens_out = zip(*map(workload.most_tokens, indices), strict=True)
    return fmean(tokens_in), fmean(tokens_out)
