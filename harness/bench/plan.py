"""What a benchmark will do: its loads, and how their results are weighed."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, count
from typing import Any, Self

from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.store.run import BenchSettings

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
    burstiness: float | None = None  # the gaps' deviation over their mean
    speed: float | None = None  # of a trace, whose own times these are
    times: Sequence[float] = field(default=(), repr=False)
    cancel: float = 0.0  # the share of requests to hang up on
    cancel_after: float | None = None

    @property
    def mode(self) -> str:
        if self.concurrency:
            return "concurrency"
        if self.speed:
            return "trace"
        return "bursty" if self.burstiness else "poisson" if self.poisson else "constant"

    @property
    def name(self) -> str:
        if self.concurrency:
            return f"c{self.concurrency}"
        if self.speed:
            return f"x{self.speed:g}"
        return f"{self.mode}-r{self.rate:g}".removeprefix("constant-")

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "times"}

    def cancels(self, index: int) -> bool:
        """Evenly through the stage, so that the share is exact."""
        return int((index + 1) * self.cancel + 1e-9) > int(index * self.cancel + 1e-9)

    def sized(self) -> Self:
        """With a default length if it has none, and with a rate's duration turned into a count."""
        if self.rate and self.duration:
            arrivals = self.arrivals()
            end = [next(arrivals) for _ in range(self.warmup + 1)][-1] + self.duration
            beyond = (n for n, at in enumerate(arrivals, 1) if at >= end or n == self.requests)
            fitting = next(beyond, self.requests)
            return replace(self, requests=fitting, duration=None)
        if self.requests or self.duration:
            return self
        usual = REQUESTS_A_STREAM * (self.concurrency or 0) + SECONDS_A_RATE * (self.rate or 0)
        return replace(self, requests=max(FEWEST_REQUESTS, math.ceil(usual)))

    def arrivals(self) -> Iterator[float]:
        """When each request of a rate is due, in seconds. Every worker draws the same times."""
        rate, draw = self.rate or math.inf, random.Random(self.seed)
        if speed := self.speed:
            return (at / speed for at in self.times)
        if self.burstiness:
            shape = self.burstiness**-2
            gaps = (draw.gammavariate(shape, 1 / rate / shape) for _ in count())
            return accumulate(gaps, initial=0.0)
        if self.poisson:
            return accumulate((draw.expovariate(rate) for _ in count()), initial=0.0)
        return (index / rate for index in count())


@dataclass(frozen=True)
class Price:
    input: float = 0.0  # per million tokens
    output: float = 0.0
    hour: float = 0.0
    cached: float | None = None  # if it is less than for other input

    def of(
        self, input_tokens: float, output_tokens: float, seconds: float, cached_share: float = 0
    ) -> float:
        saved = 0 if self.cached is None else (self.input - self.cached) * cached_share
        by_token = (input_tokens * (self.input - saved) + output_tokens * self.output) / 1e6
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
    slice_seconds: float | None = None
    metrics: dict[str, str] = field(default_factory=dict)  # URLs, by label as prices are
    more_metrics: list[str] = field(default_factory=list)

    @property
    def is_distributed(self) -> bool:
        return bool(self.ray) or self.processes > 1

    def price(self, label: str) -> Price | None:
        return self.prices.get(label, self.prices.get(""))

    def settings(self) -> BenchSettings:
        return BenchSettings(
            loads=[load.settings() for load in self.loads],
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
