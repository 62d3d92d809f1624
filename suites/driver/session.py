"""Starts and finishes a run under pytest, in one process or across pytest-xdist's workers."""

import json
import pickle
import sys
import tempfile
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from llmconform.harness.config.targets import Target
from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.sending.connect import connect_all, store_probes
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.sending.sender import Connection, senders_for
from llmconform.harness.sending.upstream import serve_upstream, through_gateway
from llmconform.harness.store.run import Manifest, Run, load_result
from llmconform.providers.config.fields import ProviderConfig, kind_of
from llmconform.providers.core.errors import SetupError
from llmconform.providers.provider import Provider
from llmconform.providers.registry import create_provider
from llmconform.providers.server import create_app, listen
from llmconform.reports.model.escaping import for_log, one_line, printable
from llmconform.reports.terminal.check import Progress, dry_run_text
from llmconform.suites.driver.lifecycle import finish_run
from llmconform.suites.driver.plan import CheckPlan
from llmconform.suites.driver.runner import CaseRunner


def start(config: pytest.Config) -> CaseRunner:
    """Registers the plugins that run the cases and finish the run."""
    loop_thread = LoopThread()
    config.add_cleanup(loop_thread.close)
    if worker_input := getattr(config, "workerinput", None):
        runner = _start_worker(config, loop_thread, worker_input)
    else:
        runner = _start_controller(config, loop_thread)
        config.pluginmanager.register(RunFinisher(config, runner), "llmconform-finisher")
    config.pluginmanager.register(runner, "llmconform-runner")
    return runner


def _start_controller(config: pytest.Config, loop_thread: LoopThread) -> CaseRunner:
    options, plan = config.option, CheckPlan.from_config(config)
    targets, out = plan.targets if plan.command == "check" else [], options.out
    if options.dry_run:
        targets = [_dry_run_target(target) for target in targets]
        scratch = tempfile.TemporaryDirectory()
        config.add_cleanup(scratch.cleanup)
        out = Path(scratch.name, "run")
    connections = _connect(targets, plan.upstream, options.wait, loop_thread)
    if plan.command == "check":
        offered = {connection.label for connection in connections}
        plan = replace(plan, targets=[one for one in plan.targets if one.label in offered])
    described = [connection.describe() for connection in connections]
    run = Run.create(out, Manifest(plan.command, described, options.seed, plan.settings(options)))
    for connection in connections:
        store_probes(run, connection.label, connection.probes)
    if config.getoption("dist", "no") != "no":
        shared = [
            (
                _for_workers(provider, loop_thread),
                [(one.label, one.capabilities) for one in connections if one.provider is provider],
            )
            for provider in dict.fromkeys(connection.provider for connection in connections)
        ]
        config.pluginmanager.register(
            _WorkerSetup(pickle.dumps((plan, run.path.resolve(), shared)))
        )
    budget = None if options.dry_run else options.budget
    return CaseRunner(config, plan, run, loop_thread, senders_for(connections, budget))


def _connect(
    targets: list[Target], port: int | None, wait: float, loop_thread: LoopThread
) -> list[Connection]:
    if not port or all(kind_of(target.config).in_process for target in targets):
        return loop_thread.enter(connect_all(targets, wait=wait))
    upstream = loop_thread.enter(serve_upstream(port, targets[0].config.model))
    connections = loop_thread.enter(connect_all(targets, wait=wait))
    return loop_thread.run(through_gateway(connections, upstream, port))


def _dry_run_target(target: Target) -> Target:
    """Returns the scripted provider that a dry run counts on, which lacks the same features."""
    real = create_provider(target.config).config
    scripted = ProviderConfig(kind="scripted", lacks=real.lacks, dialect=real.dialect)
    return replace(target, config=scripted)


def _for_workers(provider: Provider, loop_thread: LoopThread) -> ProviderConfig:
    """Returns the configuration with which an xdist worker reaches `provider`."""
    config = provider.config
    if kind_of(config).holds_weights:  # one copy of the weights, served to all the workers
        origin = loop_thread.enter(listen(create_app(provider)))
        config = replace(config, kind="http", url=f"{origin}/v1", options={})
    return config


@dataclass(frozen=True)
class _WorkerSetup:
    """A pytest plugin that sends each xdist worker the plan, the folder and the providers."""

    state: bytes

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["llmconform"] = self.state


def _start_worker(
    config: pytest.Config, loop_thread: LoopThread, given: dict[str, Any]
) -> CaseRunner:
    plan, run_path, shared = pickle.loads(given["llmconform"])
    workers, budget = given["workercount"], config.option.budget
    connections = []
    for provider_config, apis in shared:
        if rate := provider_config.requests_per_minute:
            provider_config = replace(provider_config, requests_per_minute=rate / workers)
        provider = loop_thread.enter(create_provider(provider_config))
        connections += [
            Connection(label, provider, capabilities, []) for label, capabilities in apis
        ]
    senders = senders_for(connections, budget and budget // workers)
    return CaseRunner(config, plan, Run.open(run_path), loop_thread, senders)


class RunFinisher:
    """A pytest plugin for the main process, which under xdist is the controller."""

    def __init__(self, config: pytest.Config, runner: CaseRunner) -> None:
        self._config, self._run, self._state = config, runner.run, runner.state
        self._progress: Progress | None = None
        self._started_tests = self._ended_tests = 0
        self._other_test_failed = False
        self._closing_text = ""

    @property
    def _pytest_is_silent(self) -> bool:
        """Returns whether pytest's own output is off, as it is under `llmconform check`."""
        return not self._config.pluginmanager.has_plugin("terminalreporter")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._pytest_is_silent and not self._config.option.dry_run:
            self._progress = Progress(
                self._run.manifest.targets,
                len(session.items),
                verbose=self._config.getoption("each_case", False),
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._started_tests += report.when == "setup"
        self._ended_tests += report.when == "teardown"
        result = _result_in(report)
        # The run's verdict, not the test's outcome, counts for a load or fidelity test.
        is_whole_run = getattr(report, "llmconform_whole_run", False)
        self._other_test_failed |= report.failed and result is None and not is_whole_run
        if result and self._progress:
            self._progress.show(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = _result_in(report)
        return ("error", "E", "ERROR") if result and result.outcome == Outcome.ERROR else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._state.update(getattr(node, "workeroutput", {}).get("llmconform", {}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._progress:
            self._progress.clear()
        problem, status = self._state.get("problem"), 2
        if self._started_tests:
            try:
                status = self._close(
                    whole=self._ended_tests == session.testscollected and not problem
                )
            except SetupError as error:
                problem = problem or str(error)
        else:
            self._run.discard()
            problem = problem or "No case ran."
        session.exitstatus = status
        if self._pytest_is_silent and self._closing_text:
            print(self._closing_text, flush=True)
        if problem:
            print(for_log(f"llmconform: {one_line(problem)}"), file=sys.stderr)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield
        if self._closing_text:
            terminalreporter.section("llmconform")
            terminalreporter.line(for_log(self._closing_text))

    def _close(self, whole: bool) -> int:
        options = self._config.option
        if options.dry_run:
            if self._run.manifest.command == "check":  # a load test prints its own estimate
                self._closing_text = printable(dry_run_text(self._run))
            return 0 if whole else 2
        self._run.manifest.rules = self._state.get("rules", [])
        self._run.manifest.left_out = sorted(set(self._state.get("left_out", [])))
        self._closing_text, status = finish_run(self._run, options, whole=whole)
        return 1 if self._other_test_failed else status


def _result_in(report: pytest.TestReport) -> CaseResult | None:
    stored = getattr(report, "llmconform_result", None)
    return load_result(json.loads(stored)) if stored else None
