"""What a benchmark will do: its loads, and how their results are weighed."""

import argparse
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, count
from typing import Self

from llmconform.harness.bench.workload.prompt_files import read_prompts
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.store.run import BenchSettings
from llmconform.providers.errors import SetupError, suggestion

FEWEST_REQUESTS = 20
REQUESTS_A_STREAM = 5
SECONDS_A_RATE = 10


@dataclass(frozen=True)
class Load:
    """One stage's traffic: `concurrency` requests kept in flight, or `rate` started a second."""

    concurrency: int | None = None
    rate: float | None = None
    poisson: bool = False
    requests: int | None = None  # measured ones; with `duration`, whichever ends first
    duration: float | None = None
    warmup: int = 0
    ramp: float | None = None
    seed: int = 0

    @property
    def mode(self) -> str:
        return "concurrency" if self.concurrency else "poisson" if self.poisson else "constant"

    @property
    def name(self) -> str:
        if self.concurrency:
            return f"c{self.concurrency}"
        return f"{'poisson-' if self.poisson else ''}r{self.rate:g}"

    def sized(self) -> Self:
        """With a default length if it has none, and with a rate's duration turned into a count."""
        if self.rate and self.duration:
            arrivals = self.arrivals()
            end = [next(arrivals) for _ in range(self.warmup + 1)][-1] + self.duration
            fitting = next(n for n, at in enumerate(arrivals, 1) if at >= end or n == self.requests)
            return replace(self, requests=fitting, duration=None)
        if self.requests or self.duration:
            return self
        usual = REQUESTS_A_STREAM * (self.concurrency or 0) + SECONDS_A_RATE * (self.rate or 0)
        return replace(self, requests=max(FEWEST_REQUESTS, math.ceil(usual)))

    def arrivals(self) -> Iterator[float]:
        """When each request of a rate is due, in seconds. Every worker draws the same times."""
        rate, draw = self.rate or math.inf, random.Random(self.seed).expovariate
        if self.poisson:
            return accumulate((draw(rate) for _ in count()), initial=0.0)
        return (index / rate for index in count())


@dataclass(frozen=True)
class Price:
    input: float = 0.0  # per million tokens
    output: float = 0.0
    hour: float = 0.0

    def of(self, input_tokens: float, output_tokens: float, seconds: float) -> float:
        by_token = (input_tokens * self.input + output_tokens * self.output) / 1e6
        return by_token + seconds * self.hour / 3600


@dataclass(frozen=True)
class BenchPlan:
    loads: list[Load]  # a search for the highest rate starts from the only one
    workloads: list[Workload]
    find_rate: bool = False
    slo: dict[str, float] = field(default_factory=dict)  # milliseconds, by metric
    attainment: float = 0.9
    prices: dict[str, Price] = field(default_factory=dict)  # by label; "" is for any target
    max_lag_ms: float | None = None
    processes: int = 1  # on each machine
    ray: str | None = None
    budget: int | None = None  # tokens for each target

    @property
    def is_distributed(self) -> bool:
        return bool(self.ray) or self.processes > 1

    def price(self, label: str) -> Price | None:
        return self.prices.get(label, self.prices.get(""))

    def settings(self) -> BenchSettings:
        return BenchSettings(
            loads=[asdict(load) for load in self.loads],
            workloads=[workload.settings() for workload in self.workloads],
            find_rate=self.find_rate,
            slo=self.slo,
            attainment=self.attainment,
            prices={label: asdict(price) for label, price in self.prices.items()},
            max_lag_ms=self.max_lag_ms,
            processes=self.processes,
            ray=bool(self.ray),
            budget=self.budget,
        )


def plan_from(options: argparse.Namespace, labels: list[str]) -> BenchPlan:
    """The plan that the options of `add_bench_options` describe, for targets with these labels."""
    for label, _ in options.price:
        if label and label not in labels:
            raise SetupError(f"--price names no provider: {label!r}.{suggestion(label, labels)}")
    return BenchPlan(
        loads=_loads(options),
        workloads=_workloads(options),
        find_rate=options.find_rate,
        slo=options.slo or {},
        attainment=options.attainment,
        prices={label: Price(**amounts) for label, amounts in options.price},
        max_lag_ms=options.max_lag,
        processes=options.processes or 1,
        ray=options.ray,
        budget=options.budget,
    )


def _loads(options: argparse.Namespace) -> list[Load]:
    base = Load(
        poisson=options.arrivals == "poisson",
        requests=options.requests,
        duration=options.duration,
        warmup=options.warmup,
        ramp=options.ramp_up,
        seed=options.seed or 0,
    )
    rates, streams = options.rate or [], options.concurrency or []
    if options.find_rate:
        if not options.slo:
            raise SetupError("--find-rate needs latency targets, such as --slo ttft=500,tpot=50.")
        if streams or len(rates) > 1:
            raise SetupError("--find-rate takes no --concurrency, and one --rate to start from.")
        rates = rates or [2.0]
    if base.poisson and not rates:
        raise SetupError("--arrivals poisson needs a --rate.")
    closed = [replace(base, concurrency=number) for number in streams or ([] if rates else [1])]
    if base.ramp and not closed:
        raise SetupError("--ramp-up spreads the streams of a --concurrency. Sweep --rate instead.")
    return closed + [replace(base, rate=rate) for rate in rates]


def _workloads(options: argparse.Namespace) -> list[Workload]:
    if options.shared_prefix >= options.input_tokens.low:
        raise SetupError("--shared-prefix is part of the prompt, so --input-tokens must be larger.")
    if options.no_stream and set(options.slo or {}) - {"latency"}:
        raise SetupError("With --no-stream, latency is the only target that --slo can take.")
    base = Workload(
        input_tokens=options.input_tokens,
        output_tokens=options.output_tokens,
        shared_prefix=options.shared_prefix,
        stream=not options.no_stream,
        forced=not options.natural_length,
        seed=options.seed or 0,
    )
    if not options.prompts:
        if options.prompt_field:
            raise SetupError("--prompt-field needs a file: add --prompts FILE.")
        return [replace(base, kind=kind) for kind in options.workload]
    if options.workload != ["text"] or options.shared_prefix:
        raise SetupError("--prompts are sent as they are, without --workload or --shared-prefix.")
    prompts, unsent = read_prompts(options.prompts, options.prompt_field)
    remarks = (
        [f"These fields of the file are not sent: {', '.join(unsent):.200}."] if unsent else []
    )
    return [replace(base, kind="file", prompts=prompts, remarks=remarks)]
