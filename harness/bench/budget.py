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
        sizes = list(_one_round(workload, cautious=False))
        for load in map(Load.sized, plan.loads):
            requests = load.requests and load.warmup + load.requests
            tokens_in, tokens_out = map(fmean, zip(*sizes[:requests], strict=True))
            name, unit = (
                WorkerLoad(load, workload).name,
                "conversation" if workload.dialogue else "request",
            )
            yield StageCost(name, requests, tokens_in, tokens_out, unit)


def affordable(share: WorkerLoad, tokens: int) -> WorkerLoad:
    """`share` with no more measured requests, perhaps none, than `tokens` can pay for."""
    load, totals = share.load, list(accumulate(map(sum, _one_round(share.workload, cautious=True))))
    rounds, change = divmod(max(0, tokens), totals[-1])
    most = max(0, rounds * len(totals) + bisect_right(totals, change) - load.warmup)
    return replace(share, load=replace(load, requests=min(most, load.requests or most)))


def _one_round(workload: Workload, *, cautious: bool) -> Iterator[tuple[int, int]]:
    """The estimated input and the output limit of each entry of a file, or of a sample."""
    if workload.trace:
        room = workload.capabilities.thinking_tokens
        yield from ((row.input_tokens, row.output_tokens + room) for row in workload.trace.rows)
        return
    for index in range(workload.given or REQUESTS_SAMPLED):
        requests = list(workload.conversation(index).as_recorded())
        size = _words if workload.is_synthetic and not cautious else input_tokens
        yield sum(map(size, requests)), sum(output_limit(request) or 0 for request in requests)


def _words(request: Request) -> int:
    """A synthetic prompt's words are tokens, and its size in bytes overstates them."""
    others = {name: value for name, value in request.params.items() if name in SCHEMA_FIELDS}
    return request.encode().count(b" ") + len(encode_json(others)) // BYTES_PER_TOKEN
