"""Builds run folders by hand, for the tests of reports and of the gate."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from llmconform.harness.reply import Reply
from llmconform.harness.results import CaseResult, Outcome, Timing, decide
from llmconform.harness.rules import RULES, judge
from llmconform.harness.stats import spread
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.store.stages import SampleTimes, StoredStage
from llmconform.providers.dialects.chat.writer import ChatWriter, usage
from llmconform.providers.exchange import Endpoint, Exchange, Expect, Read, Request

REPEATED_ROLE = "stream.role-once"
OUTPUT_TOKENS = 50


def streamed(*pieces, prompt="Say hello.", model="m", repeat_role=False):
    """A sound streamed exchange, unless its third event repeats the role."""
    messages = [{"role": "user", "content": prompt}]
    request = Request(Endpoint.CHAT, {"model": model, "messages": messages, "stream": True})
    writer = ChatWriter(request, model)
    events = [writer.open(), *map(writer.text, pieces or ["Hello", " there."])]
    if repeat_role:
        events[2] = events[2].replace(b'"delta":{', b'"delta":{"role":"assistant",')
    events += [writer.finish("stop"), writer.close(usage(5, len(events)))]
    reads = [Read(0.1 + 0.01 * number, event) for number, event in enumerate(events)]
    return Exchange(request, 200, writer.headers, reads, expect=Expect.SERVED)


@dataclass
class Case:
    """Its findings are those of its exchanges and `extra`, unless `findings` replaces them."""

    id: str
    exchanges: list = field(default_factory=lambda: [streamed()])
    extra: list = field(default_factory=list)
    findings: list | None = None
    ending: str | None = None
    waived: str | None = None
    fields: dict = field(default_factory=dict)


def broken(case="chat/hello[stream]", **options):
    return Case(case, [streamed(repeat_role=True)], **options)


def stopped(case, ending, reason="it stopped", **fields):
    return Case(case, [], ending=ending, fields={"reason": reason, **fields})


def simulated_stage(draw, concurrency=8, requests=200, scatter=0.2, ttft=1.0, tpot=1.0, **row):
    """Timings are log-normal with `scatter`, and each correlates 0.3 with the one before."""

    def wander(typical):
        level = draw.gauss(0, scatter)
        while True:
            level = 0.3 * level + math.sqrt(1 - 0.3**2) * draw.gauss(0, scatter)
            yield round(typical * math.exp(level), 3)

    crowding = 1 + concurrency / 16
    timings = zip(range(requests), wander(100 * crowding * ttft), wander(10 * crowding * tpot))  # noqa: B905
    samples = [
        SampleTimes(start, first, each, round(first + each * (OUTPUT_TOKENS - 1), 3))
        for start, first, each in timings
    ]
    per_second = concurrency * 1000 / fmean(sample.latency_ms for sample in samples)
    figures = {
        "stage": f"c{concurrency}",
        "workload": "text",
        "mode": "concurrency",
        "concurrency": concurrency,
        "rate": None,
        "requests": requests,
        "failed": 0,
        "valid": True,
        "problems": [],
        "notes": [],
        "errors": {},
        **{name: spread(getattr(s, name) for s in samples) for name in SampleTimes._fields[1:]},
        "first_answer_ms": spread(sample.ttft_ms for sample in samples),
        "gap_ms": spread(sample.tpot_ms for sample in samples),
        "requests_per_s": per_second,
        "output_tokens_per_s": per_second * OUTPUT_TOKENS,
        "input_tokens": 100,
        "output_tokens": OUTPUT_TOKENS,
        "asked_input_tokens": 100,
        "asked_output_tokens": OUTPUT_TOKENS,
        "tokens_estimated": False,
        **dict.fromkeys(["goodput_per_s", "meets_slo", "cost_per_million_output_tokens"]),
    }
    return StoredStage(figures | row, samples)


def simulated_run(draw, drift=0.02, ttft=1.0, tpot=1.0, **options):
    """Three stages, on a machine whose speed differs from run to run by `drift`."""
    speed = draw.lognormvariate(0, drift)
    return [
        simulated_stage(draw, streams, ttft=ttft * speed, tpot=tpot * speed, **options)
        for streams in (1, 8, 64)
    ]


def make_run(folder, *items, target="it", finished=True, manifest=None, **settings):
    """One target's cases and stages. `target` is a label or a TargetInfo."""
    if isinstance(target, str):
        target = TargetInfo(target, "http", "m", url="http://127.0.0.1:9/v1")
    command = "bench" if any(isinstance(item, StoredStage) for item in items) else "check"
    described = Manifest(command, [target], 0, {"every_case": True, **settings}, sorted(RULES))
    run = Run.create(folder, replace(described, **manifest or {}))
    for item in items:
        (add_stage if isinstance(item, StoredStage) else add_case)(run, target.name, item)
    if finished:
        run.finish()
    return Run.open(folder)


def add_case(run, target, case):
    findings = case.findings
    if findings is None:
        findings = [f for each in case.exchanges for f in judge(Reply(each), sdk=False)]
    findings = [replace(finding, waived=case.waived) for finding in findings + case.extra]
    strict = bool(run.manifest.settings.get("strict"))
    for exchange in case.exchanges:
        run.add_exchange(exchange, target, case.id)
    run.add_result(
        CaseResult(
            target,
            case.id,
            decide(findings, case.ending and Outcome(case.ending), strict=strict),
            findings=findings,
            exchanges=[exchange.id for exchange in case.exchanges],
            timings=[Timing(exchange.id, 0.25, 0.11, 10) for exchange in case.exchanges],
            **case.fields,
        )
    )


def add_stage(run, target, stage, more_columns=()):
    name = stage.row["stage"]
    run.append("stages", {"target": target} | stage.row)
    common = dict(more_columns, target=target, stage=name, error=None)
    run.append("samples", *(common | sample._asdict() for sample in stage.samples))
    add_case(run, target, Case(f"bench/{name}", []))
