"""Turns the options of `add_bench_options` into a plan, and refuses those that do not fit."""

import argparse
from dataclasses import replace
from functools import partial
from statistics import fmean

from llmconform.harness.bench.workload.conversation_files import read_conversations
from llmconform.harness.bench.workload.plan import BenchPlan, Load, Price
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.text import PROSE, corpus_of
from llmconform.harness.bench.workload.traces import (
    MOST_ROWS,
    RequestTrace,
    TraceFile,
    is_long_file,
    read_trace,
)
from llmconform.harness.bench.workload.units import Length
from llmconform.harness.files import read_text
from llmconform.harness.user_files.entries import MAX_REQUEST_TOKENS
from llmconform.harness.user_files.prompt_files import field_remarks, read_prompts
from llmconform.harness.user_files.schema_files import read_response_format, read_tools
from llmconform.providers.core.errors import SetupError, suggestion

BEGINNING_ROWS = (10_000, 100_000, MOST_ROWS)
FASTEST_RATE = 1000  # requests a second that a server is taken to reach at most
DEFAULT_BURSTINESS = 3.0
MOST_BURSTINESS = 20
OWN_LIMIT = Length(1024, 1024)  # tokens for a call or JSON whose size only the user knows
FEWEST_WORDS = 100  # in the file of `--text`
TRACE_OPTIONS = ("speed", "max_idle", "scale_input", "scale_output", "spread_ties", "trace_unit")
# Each option on the left has no effect without one of those on the right.
NEEDS = {
    **dict.fromkeys(TRACE_OPTIONS, ("trace_file",)),
    **dict.fromkeys(("think_time", "history"), ("turns", "conversations")),
    "turn_tokens": ("turns",),
    "prompt_field": ("prompts",),
    "cancel_after": ("cancel",),
    "metric": ("metrics",),
}
# Each option on the left belongs to the workload on the right.
KIND_OF = {
    "batch": "embeddings",
    "tools": "tools",
    "tool_choice": "tools",
    "response_schema": "structured",
}
SYNTHETIC = ("input_tokens", "shared_prefix")
# Each option on the left decides what those on the right would.
EXCLUDES = {
    "prompts": ("trace_file", "conversations", "turns", "shared_prefix", "text"),
    "conversations": ("trace_file", *SYNTHETIC, "turn_tokens", "text"),
    "trace_file": ("turns", *SYNTHETIC, "output_tokens"),
    "speed": ("concurrency", "rate", "find_rate"),
}


def plan_from(options: argparse.Namespace, labels: list[str]) -> BenchPlan:
    """Returns the plan for targets with these labels. Raises SetupError for a mistake."""
    _check_combinations(options)
    for option, given in (("--price", options.price), ("--metrics", options.metrics)):
        if label := next((label for label, _ in given if label and label not in labels), None):
            raise SetupError(f"{option} names no provider: {label!r}.{suggestion(label, labels)}")
    workloads = _workloads(options)
    return BenchPlan(
        loads=_loads(options, workloads[0].trace),
        workloads=workloads,
        find_rate=options.find_rate,
        slo=options.slo or {},
        attainment=options.attainment,
        prices={label: Price(**amounts) for label, amounts in options.price},
        max_lag_ms=options.max_lag,
        processes=options.processes or 1,
        ray=options.ray,
        budget=options.budget,
        slice_seconds=options.slice,
        metrics=dict(options.metrics),
        extra_metrics=options.metric,
    )


def _flag(name: str) -> str:
    return "--" + name.removesuffix("_file").replace("_", "-")


def _check_combinations(options: argparse.Namespace) -> None:
    given = {name for name, value in vars(options).items() if value}
    for name, needed in NEEDS.items():
        if name in given and given.isdisjoint(needed):
            raise SetupError(f"{_flag(name)} needs {' or '.join(map(_flag, needed))}.")
    for name, others in EXCLUDES.items():
        if name in given and (clashing := [other for other in others if other in given]):
            raise SetupError(f"{_flag(name)} cannot be combined with {_flag(clashing[0])}.")
    if options.cancel == 1:
        raise SetupError("--cancel 100 would leave nothing to measure.")
    _check_kinds(options, given)


def _check_kinds(options: argparse.Namespace, given: set[str]) -> None:
    kinds = set(options.workload)
    for name in ("conversations", "trace_file"):
        if name in given and kinds != {"text"}:
            raise SetupError(f"{_flag(name)} cannot be combined with --workload.")
    for name in ("turns", "prompts"):
        if name in given and kinds & {"completions", "embeddings"}:
            raise SetupError(f"{_flag(name)} needs a chat workload: text, tools or structured.")
    for name, kind in KIND_OF.items():
        if name in given and kind not in kinds:
            raise SetupError(f"{_flag(name)} needs --workload {kind}.")
    if (options.no_stream or "embeddings" in kinds) and set(options.slo or {}) - {"latency"}:
        raise SetupError("Without a stream, latency is the only target that --slo can take.")


def _loads(options: argparse.Namespace, trace: RequestTrace | None) -> list[Load]:
    is_bursty = options.arrivals == "bursty" or options.burstiness
    if (options.burstiness or 0) > MOST_BURSTINESS:
        raise SetupError(f"--burstiness may be {MOST_BURSTINESS} at most.")
    base = Load(
        poisson=options.arrivals == "poisson",
        requests=len(trace.rows) - options.warmup if trace else options.requests,
        duration=options.duration,
        warmup=options.warmup,
        ramp=options.ramp_up,
        seed=options.seed or 0,
        burstiness=(options.burstiness or DEFAULT_BURSTINESS) if is_bursty else None,
        cancel=options.cancel or 0.0,
        cancel_after=options.cancel_after,
    )
    rates, streams = options.rate or [], options.concurrency or []
    if options.find_rate:
        if not options.slo:
            raise SetupError("--find-rate needs latency targets, such as --slo ttft=500,tpot=50.")
        if streams or len(rates) > 1:
            raise SetupError("--find-rate takes no --concurrency, and one --rate to start from.")
        rates = rates or [2.0]
    if base.mode != "constant" and not rates:
        raise SetupError(f"--arrivals {base.mode} needs a --rate.")
    if base.ramp and not streams and (rates or trace):
        raise SetupError("--ramp-up spreads the streams of a --concurrency. Sweep --rate instead.")
    if trace and not (streams or rates):
        times, speeds = [row.at for row in trace.rows], options.speed or [1.0]
        return [replace(base, rate=trace.rate * x, speed=x, times=times) for x in speeds]
    closed = [replace(base, concurrency=number) for number in streams or ([] if rates else [1])]
    return closed + [replace(base, rate=rate) for rate in rates]


def _workloads(options: argparse.Namespace) -> list[Workload]:
    base = Workload(
        output_tokens=options.output_tokens or Workload.output_tokens,
        shared_prefix=options.shared_prefix,
        stream=not options.no_stream,
        forced=not options.natural_length,
        seed=options.seed or 0,
        text=_text(options.text),
        batch=options.batch or 1,
        session_header=options.session_header,
        tool_choice=options.tool_choice or ("required" if options.turns else None),
        may_drop_choice=bool(options.turns) and not options.tool_choice,
        tools=read_tools(options.tools) if options.tools else [],
        response_format=(
            read_response_format(options.response_schema) if options.response_schema else {}
        ),
        turns=options.turns,
        turn_tokens=options.turn_tokens or Workload.turn_tokens,
        think=options.think_time or Workload.think,
        history=options.history or Workload.history,
    )
    if options.conversations:
        limit, is_fixed = base.output_tokens.mean, options.output_tokens is not None
        plans, remarks = read_conversations(options.conversations, limit, fixed_limit=is_fixed)
        return [replace(base, kind="file", conversations=plans, remarks=remarks)]
    if options.trace_file:
        return [_trace_workload(base, options)]
    if options.prompts:
        prompts, unsent = read_prompts(options.prompts, options.prompt_field)
        own = replace(base, prompts=prompts, remarks=field_remarks(prompts, unsent))
        kinds = ["file" if kind == "text" else kind for kind in options.workload]
        return [_with_room(_checked(replace(own, kind=kind)), options) for kind in kinds]
    lengths = options.input_tokens or [base.input_tokens]
    if options.shared_prefix >= min(lengths).low:
        raise SetupError("--shared-prefix is part of the prompt, so --input-tokens must be larger.")
    longest = max(length.high for length in lengths)
    _check_size("--batch", "a request", longest * base.batch)
    if base.turns:
        turn = base.turn_tokens + base.output_tokens.high
        _check_size("--turns", "the last prompt", longest + (base.turns.high - 1) * turn)
    return [
        replace(workload, input_tokens=length, in_length_sweep=len(lengths) > 1)
        for workload in (_with_room(replace(base, kind=kind), options) for kind in options.workload)
        for length in lengths
    ]


def _checked(workload: Workload) -> Workload:
    """Returns the workload, or raises SetupError if one of its prompts lacks a constraint."""
    wanted = {"tools": ("tools", "--tools"), "structured": ("response_format", "--response-schema")}
    if workload.constrained:
        name, flag = wanted[workload.kind]
        for number, prompt in enumerate(workload.prompts, 1):
            if not (getattr(workload, name) or prompt.get(name)):
                raise SetupError(
                    f"Prompt {number} has no `{name}`. Add that to it, or give {flag}."
                )
    return workload


def _with_room(workload: Workload, options: argparse.Namespace) -> Workload:
    needs_room = workload.constrained and not (workload.is_synthetic or options.output_tokens)
    return replace(workload, output_tokens=OWN_LIMIT) if needs_room else workload


def _check_size(option: str, what: str, tokens: float) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        raise SetupError(
            f"{option} makes {what} too long. The limit is {MAX_REQUEST_TOKENS:,} tokens."
        )


def _text(source: str | None) -> str | None:
    if source is None:
        return None
    text = PROSE if source == "natural" else read_text(source)
    if corpus_of(text).size < FEWEST_WORDS:
        raise SetupError(f"{source} is too short to cut prompts from: give {FEWEST_WORDS} words.")
    return text


def _needed_part(options: argparse.Namespace) -> TraceFile:
    """Reads the trace, or of a long file only a beginning that is enough for --duration."""
    read = partial(read_trace, options.trace_file, unit=options.trace_unit)
    if options.requests or not (options.duration and is_long_file(options.trace_file)):
        return read(options.requests and options.requests + options.warmup)
    for most in BEGINNING_ROWS:
        trace, remarks = read(most)
        if len(trace.rows) < most:
            return TraceFile(trace, remarks)
        if _outlasts_duration(trace, options):
            break
    return TraceFile(trace, [*remarks, f"Only its first {most:,} requests were read."])


def _outlasts_duration(trace: RequestTrace, options: argparse.Namespace) -> bool:
    duration, warmup = float(options.duration), int(options.warmup)
    if options.concurrency or options.find_rate:  # the server decides how many it takes
        return len(trace.rows) > warmup + duration * FASTEST_RATE
    if options.rate:
        return bool(len(trace.rows) > warmup + 2 * duration * max(options.rate))
    rows = (trace.with_idle_capped(options.max_idle) if options.max_idle else trace).rows
    measured = rows[warmup:] or rows[-1:]
    return bool(measured[-1].at - measured[0].at > duration * max(options.speed or [1]))


def _trace_workload(base: Workload, options: argparse.Namespace) -> Workload:
    trace, remarks = _needed_part(options)
    if len(trace.rows) <= options.warmup:
        raise SetupError(f"--warmup leaves none of the {len(trace.rows):,} requests of the trace.")
    if options.scale_input and trace.rows[0].prompt:
        raise SetupError("A recording's prompts are sent as they were, without --scale-input.")
    inputs, outputs = options.scale_input or 1, options.scale_output or 1
    longest = inputs * max(1, *(row.input_tokens for row in trace.rows))
    _check_size("--scale-input" if options.scale_input else "The trace", "a prompt", longest)
    longest = outputs * max(1, *(row.output_tokens for row in trace.rows))
    _check_size("--scale-output" if options.scale_output else "The trace", "a reply", longest)
    trace = trace.scaled(inputs, outputs)
    if (inputs, outputs) != (1, 1):
        remarks.append(
            f"The lengths of its prompts were multiplied by {inputs:g}, and those of its replies "
            f"by {outputs:g}."
        )
    if options.spread_ties:
        trace = trace.with_ties_spread()
    if options.max_idle:
        trace = trace.with_idle_capped(options.max_idle)
    remarks.append(trace.description())
    if options.concurrency or options.rate or options.find_rate:
        remarks.append("Its own times give way to the load that was asked for.")
    elif 2 * (times := len({row.at for row in trace.rows})) < len(trace.rows):
        remarks.append(
            f"It has only {times:,} different times, with up to {trace.largest_tie:,} requests at "
            "one, which may be its logger's clock and no real burst. --spread-ties spaces them out."
        )
    tokens_in = round(fmean(row.input_tokens for row in trace.rows))
    tokens_out = round(fmean(row.output_tokens for row in trace.rows))
    return replace(
        base,
        kind="trace",
        trace=trace,
        remarks=remarks,
        input_tokens=Length(tokens_in, tokens_in),
        output_tokens=Length(tokens_out, tokens_out),
    )
