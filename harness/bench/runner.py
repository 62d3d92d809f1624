"""Sets a benchmark up, and runs it on one target after another."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from llmconform.harness.bench.load.channel import channel_for, lean_provider
from llmconform.harness.bench.load.poller import precise_loop
from llmconform.harness.bench.measure.server_metrics import ServerMetrics
from llmconform.harness.bench.stage_runner import BenchTarget, StageRunner, Watcher
from llmconform.harness.bench.warm_up import RefusedError, warm_up
from llmconform.harness.bench.worker_pool import (
    LocalHandle,
    ProcessHandle,
    Worker,
    WorkerHandle,
    WorkerPool,
)
from llmconform.harness.bench.workload.plan import BenchPlan
from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.config.targets import Target
from llmconform.harness.reply import Reply
from llmconform.harness.sending.connect import connect_all, store_probes
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.sending.sender import Connection
from llmconform.harness.sending.tokens import tokens_used
from llmconform.harness.store.run import Run
from llmconform.providers.core.errors import SetupError
from llmconform.providers.dialects.base import InexpressibleError

SWITCH_SECONDS = 0.0002  # how long the loop thread may wait for the interpreter lock


def run_benchmark(
    targets: Sequence[Target],
    plan: BenchPlan,
    open_run: Callable[[], Run],
    watcher: Watcher,
    *,
    wait: float = 0,
) -> tuple[Run, KeyboardInterrupt | SetupError | None]:
    """Returns the run, and whatever stopped it early. The stages before that are kept.

    It reaches every target and worker before `open_run`, so that a mistake leaves no folder.
    """
    with closing(LoopThread(precise_loop())) as background, ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        watcher.begins(plan)
        tools = any(workload.offers_tools for workload in plan.workloads)
        chat = any(workload.is_chat for workload in plan.workloads)
        connecting = connect_all(targets, wait=wait, tools=tools, chat=chat, create=lean_provider)
        connections = background.enter(connecting)
        reached = [_warm_up_target(connection, plan, background) for connection in connections]
        local_worker = Worker(background)
        pool = stack.enter_context(_worker_pool(plan, reached, local_worker))
        run = open_run()
        run.manifest.targets = [target.info for target in reached]
        run.manifest.settings["bench"] = plan.settings()
        run.save_manifest()
        if not all(workload.is_synthetic and not workload.text for workload in plan.workloads):
            run.make_private()
        for target in reached:
            store_probes(run, target.info.name, target.failed_probes)
        try:
            for before, target in zip([None, *reached], reached, strict=False):
                if before and before.channel.provider is target.channel.provider:
                    target.tokens_spent += before.tokens_spent  # its APIs share one budget
                if plan.is_distributed:
                    pool.set_target(target.channel.provider.config)
                local_worker.channel = target.channel
                stages = StageRunner(plan, target, pool, run, watcher)
                for workload, warmed in zip(plan.workloads, target.warm_ups, strict=True):
                    stages.run(workload, warmed)
        except (KeyboardInterrupt, SetupError) as error:
            return run, error
    return run, None


@contextmanager
def _worker_pool(
    plan: BenchPlan, reached: list[BenchTarget], local_worker: Worker
) -> Iterator[WorkerPool]:
    with ExitStack() as stack:
        handles: list[WorkerHandle] = [LocalHandle(local_worker)]
        if plan.ray:
            from llmconform.harness.bench.ray_workers import ray_workers

            handles = stack.enter_context(ray_workers(plan.ray, plan.processes))
        elif plan.processes > 1:
            handles = [ProcessHandle() for _ in range(plan.processes)]
        pool = stack.enter_context(closing(WorkerPool(handles)))
        if plan.is_distributed:
            for target in reached:
                pool.set_target(target.channel.provider.config)
            if failures := pool.pop_failures():
                raise SetupError(f"{failures[0]} Every machine needs this release of llmconform.")
        yield pool


def _warm_up_target(connection: Connection, plan: BenchPlan, background: LoopThread) -> BenchTarget:
    channel, label = channel_for(connection.provider), connection.label
    if plan.is_distributed and not channel.is_remote:
        raise SetupError(
            f"{label} runs inside this process. To load it from several, start "
            "`llmconform serve` and name its URL."
        )
    target = BenchTarget(replace(connection.describe(), transport=channel.name), channel, [])
    target.tokens_spent += sum(tokens_used(Reply(probe)) for probe in connection.probes)
    target.failed_probes += [probe for probe in connection.probes if probe.expect]
    if url := plan.metrics.get(label, plan.metrics.get("")):
        target.metrics = ServerMetrics(url, plan.extra_metrics)
    for planned in plan.workloads:
        workload = replace(planned, capabilities=connection.capabilities)
        _check_prompts(workload, label)
        try:
            done = background.run(warm_up(label, channel, workload))
            target.warm_ups.append(done)
            target.tokens_spent += done.tokens_spent
            target.failed_probes += done.failures
        except RefusedError as refusal:
            if not workload.is_optional:
                raise SetupError(f"{label} refuses the requests ({refusal}).") from refusal
            target.warm_ups.append(refusal)
    return target


def _check_prompts(workload: Workload, label: str) -> None:
    """Raises SetupError if the target's API cannot express one of the user's prompts."""
    for number in range(workload.file_entries):
        try:
            list(workload.conversation(number).as_recorded())
        except InexpressibleError as error:
            raise SetupError(f"Prompt {number + 1} cannot be sent to {label}: {error}.") from None
