"""Sets a benchmark up, and runs it on one target after another."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from llmconform.harness.bench.load.channel import channel_for, lean_provider
from llmconform.harness.bench.load.clock import precise_loop
from llmconform.harness.bench.plan import BenchPlan
from llmconform.harness.bench.server_metrics import ServerMetrics
from llmconform.harness.bench.stage_runner import BenchTarget, StageRunner, Watcher
from llmconform.harness.bench.warm_up import RefusedError, rehearse
from llmconform.harness.bench.workers.fleet import Fleet, Handle, LocalHandle, ProcessHandle
from llmconform.harness.bench.workers.worker import Worker
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.config.targets import Target
from llmconform.harness.reply import Reply
from llmconform.harness.sending.connect import Connection, connect_all
from llmconform.harness.sending.loop_thread import Background
from llmconform.harness.sending.tokens import tokens_used
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.probes import store_probes
from llmconform.providers.core.errors import SetupError
from llmconform.providers.dialects.base import InexpressibleError

SWITCH_SECONDS = 0.0002  # how long the loop that keeps time may wait for this thread


class BenchEnding(NamedTuple):
    run: Run
    stopped: KeyboardInterrupt | SetupError | None  # what cut it short; earlier stages are kept


def run_benchmark(
    targets: Sequence[Target],
    plan: BenchPlan,
    open_run: Callable[[], Run],
    watcher: Watcher,
    *,
    wait: float = 0,
) -> BenchEnding:
    """Reaches every target and worker before `open_run`, so that a mistake leaves no folder."""
    with closing(Background(precise_loop())) as background, ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        watcher.begins(plan)
        tools = any(workload.offers_tools for workload in plan.workloads)
        chat = any(workload.is_chat for workload in plan.workloads)
        connecting = connect_all(targets, wait=wait, tools=tools, chat=chat, create=lean_provider)
        connections = background.enter(connecting)
        subjects = [_reach(connection, plan, background) for connection in connections]
        here = Worker(background)
        fleet = stack.enter_context(_fleet(plan, subjects, here))
        run = open_run()
        run.manifest.targets = [subject.info for subject in subjects]
        run.manifest.settings["bench"] = plan.settings()
        run.save_manifest()
        if not all(workload.is_synthetic and not workload.text for workload in plan.workloads):
            run.make_private()
        for subject in subjects:
            store_probes(run, subject.info.name, subject.failed_probes)
        try:
            for before, subject in zip([None, *subjects], subjects, strict=False):
                if before and before.channel.provider is subject.channel.provider:
                    subject.tokens_spent += before.tokens_spent  # its APIs share one budget
                if plan.is_distributed:
                    fleet.aim(subject.channel.provider.config)
                here.use(subject.channel)
                stages = StageRunner(plan, subject, fleet, run, watcher)
                for workload, rehearsal in zip(plan.workloads, subject.rehearsals, strict=True):
                    stages.run(workload, rehearsal)
        except (KeyboardInterrupt, SetupError) as error:
            return BenchEnding(run, error)
    return BenchEnding(run, None)


@contextmanager
def _fleet(plan: BenchPlan, subjects: list[BenchTarget], here: Worker) -> Iterator[Fleet]:
    with ExitStack() as stack:
        handles: list[Handle] = [LocalHandle(here)]
        if plan.ray:
            from llmconform.harness.bench.workers.ray_workers import ray_workers

            handles = stack.enter_context(ray_workers(plan.ray, plan.processes))
        elif plan.processes > 1:
            handles = [ProcessHandle() for _ in range(plan.processes)]
        fleet = stack.enter_context(closing(Fleet(handles)))
        if plan.is_distributed:
            for subject in subjects:
                fleet.aim(subject.channel.provider.config)
            if losses := fleet.take_losses():
                raise SetupError(f"{losses[0]} Every machine needs this release of llmconform.")
        yield fleet


def _reach(connection: Connection, plan: BenchPlan, background: Background) -> BenchTarget:
    channel, label = channel_for(connection.provider), connection.label
    if plan.is_distributed and not channel.is_remote:
        raise SetupError(
            f"{label} runs inside this process. To load it from several, start "
            "`llmconform serve` and name its URL."
        )
    subject = BenchTarget(replace(connection.describe(), transport=channel.name), channel, [])
    subject.tokens_spent += sum(tokens_used(Reply(probe)) for probe in connection.probes)
    subject.failed_probes += [probe for probe in connection.probes if probe.expect]
    if url := plan.metrics.get(label, plan.metrics.get("")):
        subject.metrics = ServerMetrics(url, plan.more_metrics)
    for planned in plan.workloads:
        workload = replace(planned, capabilities=connection.capabilities)
        _check_prompts(workload, label)
        try:
            subject.rehearsals.append(done := background.run(rehearse(label, channel, workload)))
            subject.tokens_spent += done.tokens_spent
            subject.failed_probes += done.failures
        except RefusedError as refusal:
            if not workload.is_optional:
                raise SetupError(f"{label} refuses the requests ({refusal}).") from refusal
            subject.rehearsals.append(refusal)
    return subject


def _check_prompts(workload: Workload, label: str) -> None:
    for number in range(workload.given):
        try:
            list(workload.conversation(number).as_recorded())
        except InexpressibleError as error:
            raise SetupError(f"Prompt {number + 1} cannot be sent to {label}: {error}.") from None
