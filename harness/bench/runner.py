"""Sets a benchmark up, and runs it on one target after another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from llmconform.harness.bench.load.channel import channel_for
from llmconform.harness.bench.load.clock import precise_loop
from llmconform.harness.bench.load.workers import Fleet, Handle, LocalHandle, ProcessHandle, Worker
from llmconform.harness.bench.plan import BenchPlan
from llmconform.harness.bench.stage_runner import BenchTarget, StageRunner, Watcher
from llmconform.harness.bench.workload.warm_up import RefusedError, rehearse
from llmconform.harness.config.targets import Target
from llmconform.harness.sending.connect import connect
from llmconform.harness.sending.loop_thread import Background
from llmconform.harness.store.run import Run
from llmconform.providers.errors import SetupError


class Benchmark:
    """Made by `prepared`, and good for one run."""

    def __init__(
        self, plan: BenchPlan, subjects: list[BenchTarget], fleet: Fleet, here: Worker
    ) -> None:
        self._plan, self._subjects, self._fleet, self._here = plan, subjects, fleet, here
        self.targets = [subject.info for subject in subjects]

    def run(self, run: Run, watcher: Watcher) -> None:
        """Raises KeyboardInterrupt after an interrupted stage has been written down."""
        for subject in self._subjects:
            if self._plan.is_distributed:
                self._fleet.aim(subject.channel.provider.config)
            self._here.use(subject.channel)
            series = StageRunner(self._plan, subject, self._fleet, run, watcher)
            for workload, rehearsal in zip(self._plan.workloads, subject.rehearsals, strict=True):
                series.run(workload, rehearsal)


@contextmanager
def prepared(targets: Sequence[Target], plan: BenchPlan, *, wait: float = 0) -> Iterator[Benchmark]:
    """Reaches every target and worker first, so that a set-up mistake costs no measurement."""
    with closing(Background(precise_loop())) as background, ExitStack() as stack:
        subjects = [_reach(target, plan, background, wait) for target in targets]
        here = Worker(background)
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
        yield Benchmark(plan, subjects, fleet, here)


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
