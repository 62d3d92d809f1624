"""Builds run folders by hand, for the tests of reports and of the gate."""

import heapq
import json
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

from llmconform.harness.bench.measure.analyzer import StageTotals
from llmconform.harness.bench.measure.figures import stage_figures
from llmconform.harness.bench.workload.plan import BenchPlan, Load, WorkerLoad
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.units import Length
from llmconform.harness.reply import Reply
from llmconform.harness.results import STAGE_PREFIX, CaseResult, Outcome, Timing, decide_outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.store.reliability import reliability_of
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.store.samples import COLUMNS, Sample, SampleTable
from llmconform.harness.store.stages import StoredStage
from llmconform.providers.core.exchange import Endpoint, Exchange, Expect, Read, Request
from llmconform.providers.dialects.chat import ChatWriter, usage
from llmconform.reports.html.page import report_html
from llmconform.reports.model.fidelity import fidelity_reports
from llmconform.reports.model.providers import join_by_label, read_sources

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


def failing(case, message, *, mended=False):
    """A case whose request gets HTTP 500, and is served on a retry if it is `mended`."""
    body = json.dumps({"error": {"message": message}}).encode()
    error = replace(streamed(), status=500, reads=[Read(0.1, body)])
    error.headers = {"content-type": "application/json"}
    if mended:
        findings = [finding.as_flaky() for finding in judge(Reply(error))]
        return Case(case, [error, streamed()], findings=findings, fields={"flaky": True})
    return Case(case, [error], fields={"reason": f"not served: HTTP 500: {message}"})


def stopped(case, ending, reason="it stopped", **fields):
    return Case(case, [], ending=ending, fields={"reason": reason, **fields})


class SimulatedStage(StoredStage):
    def __new__(cls, row, samples, sample_rows):
        stage = super().__new__(cls, row, samples)
        stage.sample_rows = sample_rows
        return stage


def table_of(rows):
    table = SampleTable()
    for row in rows:
        table.add(dict.fromkeys([*COLUMNS, "error", "output"]) | {"tokens_estimated": False} | row)
    return table


def simulated_stage(draw, concurrency=8, requests=200, scatter=0.2, ttft=1.0, tpot=1.0, **row):
    """Timings are log-normal with `scatter`, and each correlates 0.3 with the one before."""

    def wander(typical):
        level = draw.gauss(0, scatter)
        while True:
            level = 0.3 * level + math.sqrt(1 - 0.3**2) * draw.gauss(0, scatter)
            yield round(typical * math.exp(level), 3)

    crowding = 1 + concurrency / 16
    firsts, steps = wander(100 * crowding * ttft), wander(10 * crowding * tpot)
    rows, free_at = [], [0.0] * concurrency
    for index in range(requests):
        start, first, each = free_at[0], next(firsts), next(steps)
        latency = round(first + each * (OUTPUT_TOKENS - 1), 3)
        end = round(start + latency / 1000, 6)
        heapq.heapreplace(free_at, end)
        sample = Sample(
            index, 0, start, end, 0.0, 0.0, 200, None, first, first, each, each, latency
        )
        sample.input_tokens, sample.output_tokens = 100, OUTPUT_TOKENS
        rows.append(vars(sample))
    workload = Workload("text", Length(100, 100), Length(OUTPUT_TOKENS, OUTPUT_TOKENS))
    stage, totals = WorkerLoad(Load(concurrency), workload), StageTotals()
    totals.merge(StageTotals(rows, gaps=Counter(round(sample["tpot_ms"] * 100) for sample in rows)))
    figures = stage_figures(stage, totals, BenchPlan([stage.load], [workload]), "it")
    return SimulatedStage(figures | row, totals.samples, rows)


def rated_stage(concurrency=8, **outputs):
    """A stage whose replies are `usable`, or unusable for causes such as `off_schema`."""
    counts = {name.replace("_", "-"): count for name, count in outputs.items()}
    return simulated_stage(Random(0), concurrency, 70, reliability=reliability_of(counts))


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
            decide_outcome(findings, case.ending and Outcome(case.ending), strict=strict),
            findings=findings,
            exchanges=[exchange.id for exchange in case.exchanges],
            timings=[Timing(exchange.id, 0.25, 0.11, 10) for exchange in case.exchanges],
            **{"shown": case.fields.get("features", []), **case.fields},
        )
    )


def add_stage(run, target, stage):
    name = stage.row["stage"]
    run.append("stages", stage.row | {"target": target})
    run.append("samples", *({"target": target, "stage": name} | row for row in stage.sample_rows))
    add_case(run, target, Case(STAGE_PREFIX + name, [], fields={"stage": name}))


def providers_of(*runs):
    return join_by_label(read_sources(runs))


def page_of(*runs):
    return report_html(providers_of(*runs), fidelity=fidelity_reports(runs))


def dated(day):
    """The `manifest` of a run that started on this day."""
    return {"started": f"2026-01-{day:02}T12:00:00+00:00"}
