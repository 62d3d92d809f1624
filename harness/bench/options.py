"""The options that shape a benchmark, shared by `llmconform bench` and the pytest plugin."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import partial

from llmconform.harness.bench.workload.units import TIME_UNITS, Length
from llmconform.harness.config.options import AddOption, amount, count, one_of, seconds, several

WORKLOADS = ("text", "tools", "structured", "completions", "embeddings")
MOST_TURNS = 10_000
MOST_BATCH_INPUTS = 10_000  # in one request for embeddings


def _percent(text: str) -> float:
    if (percent := amount(text.removesuffix("%"))) > 100 or percent < 1:
        raise ArgumentTypeError(f"{text!r} is not a percentage from 1 to 100")
    return percent / 100


def _tokens(text: str, least: int = 1) -> int:
    from llmconform.harness.user_files.entries import MAX_REQUEST_TOKENS  # too heavy for --help

    return count(text, least, MAX_REQUEST_TOKENS)


def _length(text: str, parse: Callable[[str], int] = _tokens) -> Length:
    low, _, high = text.partition("-")
    length = Length(parse(low or text), parse(high or low))
    if length.low > length.high:
        raise ArgumentTypeError(f"{text!r} should name the smaller length first")
    return length


def _pause(text: str) -> tuple[float, float]:
    low, _, high = text.partition("-")
    least, most = amount(low or text, zero=True), amount(high or low, zero=True)
    if least > most:
        raise ArgumentTypeError(f"{text!r} should name the shorter time first")
    return least, most


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ArgumentTypeError("give only the header's name, such as x-session-id")
    return text.lower()


def _metrics_url(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"(?:(.+?)=)??(https?://\S+)", text)):
        raise ArgumentTypeError("write it as http://HOST:PORT/metrics, perhaps after LABEL=")
    return found[1] or "", found[2]


def _named_amounts(text: str, *names: str) -> dict[str, float]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=(.+)", part) for part in text.split(",")]
    if not all(pair and pair[1] in names for pair in pairs):
        raise ArgumentTypeError(f"{text!r} should be NAME=NUMBER,... with {', '.join(names)}")
    return {pair[1]: amount(pair[2], zero=True) for pair in pairs if pair}


def _slo(text: str) -> dict[str, float]:
    return _named_amounts(text.replace("ms", ""), "ttft", "first_answer", "tpot", "latency")


def _price(text: str) -> tuple[str, dict[str, float]]:
    label, _, prices = text.rpartition(":")
    return label, _named_amounts(prices, "input", "cached", "written", "output", "hour")


def add_bench_options(add: AddOption, trace_flag: str = "--trace") -> None:
    add_repeatable = partial(add, action="append", default=[])
    _add_load_options(add)
    _add_workload_options(add)
    _add_conversation_options(add)
    _add_trace_options(add, trace_flag)
    add(
        "--slo",
        type=_slo,
        metavar="ttft=MS,tpot=MS",
        help="latency targets for goodput and --find-rate; also first_answer and latency",
    )
    add(
        "--attainment",
        type=_percent,
        default=0.9,
        metavar="PERCENT",
        help="how many requests must meet --slo for a stage to meet it (default: 90)",
    )
    add_repeatable(
        "--price",
        type=_price,
        metavar="[LABEL:]input=P,output=P",
        help="prices per million tokens, also cached=P and written=P, or hour=P; may be repeated",
    )
    add(
        "--max-lag",
        type=amount,
        metavar="MS",
        help="the client lag that makes a stage invalid (default: 10, or 10%% of the median "
        "time to first token)",
    )
    add("--slice", type=seconds, metavar="SECONDS", help="the step of the figures over time")
    add_repeatable(
        "--metrics",
        type=_metrics_url,
        metavar="[LABEL=]URL",
        help="the server's Prometheus metrics, to show on the same time axis",
    )
    add_repeatable(
        "--metric", metavar="NAME", help="a metric to show besides the known ones; may be repeated"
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
        choices=("constant", "poisson", "bursty"),
        default="constant",
        help="how the requests of a rate are spaced (default: constant)",
    )
    add(
        "--burstiness",
        type=amount,
        metavar="X",
        help="the deviation of bursty gaps over their mean, where Poisson's is 1 (default: 3)",
    )
    add("--cancel", type=_percent, metavar="PERCENT", help="hang up on this share of the requests")
    add(
        "--cancel-after",
        type=seconds,
        metavar="SECONDS",
        help="when to hang up (default: half the time that a reply takes alone)",
    )
    add("--find-rate", action="store_true", help="search for the highest rate that meets --slo")
    add(
        "--requests",
        type=count,
        metavar="N",
        help="requests or conversations a stage (default: 5 a stream or 10 s of a rate)",
    )
    add("--duration", type=seconds, metavar="SECONDS", help="start requests for this long a stage")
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
        type=several(partial(one_of, WORKLOADS)),
        default=["text"],
        metavar="KIND,...",
        help=f"what to ask for, of {', '.join(WORKLOADS)}; each gets every stage (default: text)",
    )
    add(
        "--input-tokens",
        type=several(_length),
        metavar="N[-M],...",
        help="the length of a synthetic prompt, a range, or a ladder of them (default: 256)",
    )
    add(
        "--output-tokens",
        type=_length,
        metavar="N[-M]",
        help="the length of a reply, or a range (default: 100)",
    )
    add(
        "--shared-prefix",
        type=lambda text: _tokens(text, least=0),
        default=0,
        metavar="N",
        help="begin every prompt with the same N of its tokens, to measure a prefix cache",
    )
    add(
        "--text",
        metavar="natural|FILE",
        help="cut prompts from built-in prose or from your own text (default: random words)",
    )
    add(
        "--batch",
        type=lambda text: count(text, most=MOST_BATCH_INPUTS),
        metavar="N",
        help="inputs in a request for embeddings (default: 1)",
    )
    add("--prompts", metavar="FILE", help="send your own prompts, from JSONL, JSON, CSV or text")
    add("--prompt-field", metavar="NAME", help="the column or key of FILE that holds the prompt")
    add("--tools", metavar="FILE", help="your own tools for --workload tools, as JSON")
    add(
        "--tool-choice",
        choices=("auto", "required"),
        help="whether --workload tools forces its calls (default: auto, or required with --turns)",
    )
    add("--response-schema", metavar="FILE", help="your own JSON Schema for --workload structured")
    add(
        "--no-stream",
        action="store_true",
        help="ask for whole replies, which have no time to first token",
    )
    add("--natural-length", action="store_true", help="let replies end early (no ignore_eos)")


def _add_conversation_options(add: AddOption) -> None:
    add(
        "--turns",
        type=lambda text: _length(text, partial(count, most=MOST_TURNS)),
        metavar="N[-M]",
        help="hold conversations of this many turns",
    )
    add("--conversations", metavar="FILE", help="hold your own, from ShareGPT or chat messages")
    add(
        "--turn-tokens",
        type=_tokens,
        metavar="N",
        help="the length of each later message or tool result (default: 64)",
    )
    add("--think-time", type=_pause, metavar="S[-S]", help="seconds before each later turn")
    add(
        "--history",
        choices=("live", "with-reasoning", "recorded"),
        help="which reply the next turn sends back (default: live)",
    )
    add(
        "--session-header",
        type=_header_name,
        metavar="NAME",
        help="a header with an id for each conversation, for a router",
    )


def _add_trace_options(add: AddOption, flag: str) -> None:
    add(
        flag,
        dest="trace_file",
        metavar="FILE",
        help="replay a Mooncake, Bailian, Azure or BurstGPT trace, or a recorded run",
    )
    add(
        "--speed", type=several(amount), metavar="1,2,4", help="a stage for each speed of the trace"
    )
    add("--max-idle", type=seconds, metavar="SECONDS", help="shorten the trace's longer gaps")
    add("--scale-input", type=amount, metavar="X", help="multiply the lengths of its prompts")
    add("--scale-output", type=amount, metavar="X", help="multiply the lengths of its replies")
    add("--spread-ties", action="store_true", help="space out its rows that have one timestamp")
    add(
        "--trace-unit",
        choices=tuple(TIME_UNITS),
        help="the unit of its timestamps (default: that of a Unix time, or by format)",
    )
