"""The options that shape a benchmark, shared by `llmconform bench` and the pytest plugin."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from llmconform.harness.config.options import AddOption

T = TypeVar("T")
WORKLOADS = ("text", "tools", "structured")
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


class Length(NamedTuple):
    """A number of tokens, drawn evenly between two bounds."""

    low: int
    high: int

    @property
    def mean(self) -> int:
        return (self.low + self.high) // 2


def count(text: str, least: int = 1) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def amount(text: str, *, zero: bool = False) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ArgumentTypeError(f"{text!r} is not a number {'from 0 up' if zero else 'above 0'}")
    return value


def _seconds(text: str) -> float:
    if text[-1:] in SECONDS_IN:
        return amount(text[:-1]) * SECONDS_IN[text[-1]]
    return amount(text)


def _share(text: str) -> float:
    if (percent := amount(text.removesuffix("%"))) > 100 or percent < 1:
        raise ArgumentTypeError(f"{text!r} is not a percentage from 1 to 100")
    return percent / 100


def _length(text: str) -> Length:
    low, _, high = text.partition("-")
    length = Length(count(low or text), count(high or low))
    if length.low > length.high:
        raise ArgumentTypeError(f"{text!r} should name the smaller length first")
    return length


def _workload(text: str) -> str:
    if text not in WORKLOADS:
        raise ArgumentTypeError(f"{text!r} is none of {', '.join(WORKLOADS)}")
    return text


def several(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def _named_amounts(text: str, *names: str) -> dict[str, float]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=(.+)", part) for part in text.split(",")]
    if not all(pair and pair[1] in names for pair in pairs):
        raise ArgumentTypeError(f"{text!r} should be NAME=NUMBER,... with {', '.join(names)}")
    return {pair[1]: amount(pair[2], zero=True) for pair in pairs if pair}


def _slo(text: str) -> dict[str, float]:
    return _named_amounts(text.replace("ms", ""), "ttft", "first_answer", "tpot", "latency")


def _price(text: str) -> tuple[str, dict[str, float]]:
    label, _, prices = text.rpartition(":")
    return label, _named_amounts(prices, "input", "output", "hour")


def add_bench_options(add: AddOption) -> None:
    _add_load_options(add)
    _add_workload_options(add)
    add(
        "--slo",
        type=_slo,
        metavar="ttft=MS,tpot=MS",
        help="latency targets for goodput and --find-rate; also first_answer and latency",
    )
    add(
        "--attainment",
        type=_share,
        default=0.9,
        metavar="PERCENT",
        help="how many requests must meet --slo for a stage to meet it (default: 90)",
    )
    add(
        "--price",
        type=_price,
        action="append",
        default=[],
        metavar="[LABEL:]input=P,output=P",
        help="prices per million tokens, or hour=P; may be repeated",
    )
    add(
        "--max-lag",
        type=amount,
        metavar="MS",
        help="the client lag that makes a stage invalid (default: 10, or 10%% of the median TTFT)",
    )
    add("--processes", type=count, metavar="N", help="load processes (default: 1 a machine)")
    add("--ray", metavar="ADDRESS", help="send the load from every node of this Ray cluster")


def _add_load_options(add: AddOption) -> None:
    add(
        "--concurrency",
        type=several(count),
        metavar="1,8,64",
        help="a stage for each number of requests in flight (default: 1)",
    )
    add(
        "--rate",
        type=several(amount),
        metavar="2,5,10",
        help="a stage for each number of requests started a second",
    )
    add(
        "--arrivals",
        choices=("constant", "poisson"),
        default="constant",
        help="how the requests of a rate are spaced (default: constant)",
    )
    add("--find-rate", action="store_true", help="search for the highest rate that meets --slo")
    add(
        "--requests",
        type=count,
        metavar="N",
        help="measured requests a stage (default: 5 a stream or 10 s of a rate, at least 20)",
    )
    add("--duration", type=_seconds, metavar="SECONDS", help="start requests for this long a stage")
    add(
        "--warmup",
        type=lambda text: count(text, least=0),
        default=0,
        metavar="N",
        help="unmeasured requests that lead each stage (default: 0; one always leads the run)",
    )
    add(
        "--ramp-up",
        type=lambda text: amount(text, zero=True),
        metavar="SECONDS",
        help="spread the streams' starts over this long (default: at most half a reply)",
    )


def _add_workload_options(add: AddOption) -> None:
    add(
        "--workload",
        type=several(_workload),
        default=["text"],
        metavar=",".join(WORKLOADS),
        help="what to ask for; each gets every stage (default: text)",
    )
    add(
        "--input-tokens",
        type=_length,
        default=Length(256, 256),
        metavar="N[-M]",
        help="the length of a synthetic prompt, or a range (default: 256)",
    )
    add(
        "--output-tokens",
        type=_length,
        default=Length(100, 100),
        metavar="N[-M]",
        help="the length of a reply, or a range (default: 100)",
    )
    add(
        "--shared-prefix",
        type=lambda text: count(text, least=0),
        default=0,
        metavar="N",
        help="begin every prompt with the same N of its tokens, to measure a prefix cache",
    )
    add("--prompts", metavar="FILE", help="send your own prompts, from JSONL, JSON, CSV or text")
    add("--prompt-field", metavar="NAME", help="the column or key of FILE that holds the prompt")
    add("--no-stream", action="store_true", help="ask for whole replies, which have no TTFT")
    add("--natural-length", action="store_true", help="let replies end early (no ignore_eos)")
