"""Sets a benchmark up, and runs it on one target after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from llmconform.harness.bench.load.channel import channel_for
from llmconform.harness.bench.load.clock import precise_loop
from llmconform.harness.bench.load.workers import Fleet, Handle, LocalHandle, ProcessHandle, Worker
from llmconform.harness.bench.plan import BenchPlan
from llmconform.harness.bench.stage_runner import BenchTarget, StageRunner, Watcher
from llmconform.harness.bench.warm_up import RefusedError, rehearse
from llmconform.harness.config.targets import Target
from llmconform.harness.sending.connect import connect
from llmconform.harness.sending.loop_thread import Background
from llmconform.harness.store.run import Run
from llmconform.providers.errors import SetupError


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
        subjects = [_reach(target, plan, background, wait) for target in targets]
        here = Worker(background)
        fleet = stack.enter_context(_fleet(plan, subjects, here))
        run = open_run()
        run.manifest.targets = [subject.info for subject in subjects]
        run.manifest.settings["bench"] = plan.settings()
        run.save_manifest()
        try:
            for subject in subjects:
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
            from llmconform.harness.bench.load.ray_workers import ray_workers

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


def _reach(target: Target, plan: BenchPlan, background: Background, wait: float) -> BenchTarget:
    connection = background.enter(connect(target, wait=wait, greet=False))
    channel, label = channel_for(connection.provider), target.label
    if plan.is_distributed and not channel.is_remote:
        raise SetupError(
            f"{label} runs inside this process. To load it from several, start "
            "`llmconform serve` and name its URL."
        )
    subject = BenchTarget(replace(connection.describe(), transport=channel.name), channel, [])
    for workload in plan.workloads:
        try:
            subject.rehearsals.append(done := background.run(rehearse(label, channel, workload)))
            subject.tokens_spent += done.tokens_spent
        except RefusedError as refusal:
            if not workload.constrained:
                raise SetupError(f"{label} refuses the requests ({refusal}).") from refusal
            subject.rehearsals.append(refusal)
    return subject
