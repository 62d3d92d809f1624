"""Runs the cases under pytest, in one process or across pytest-xdist's workers.

It takes two plugins. `CaseRunner` is in every process that runs cases. `RunFinisher` is in the main
one alone, and hears of each case through pytest's reports.
"""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypedDict

import pytest

from llmconform.harness.recovery import open_run
from llmconform.harness.results import CaseResult, Outcome, decide_outcome
from llmconform.harness.rules import RULES
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.sending.sender import Sender
from llmconform.harness.store.run import Run, TargetInfo, load_result
from llmconform.harness.verdict.compare import baselines_by_target
from llmconform.harness.verdict.criteria import (
    UNFORCED_CASES,
    answers_in,
    features_shown,
    had_to_succeed,
    said_nothing,
)
from llmconform.harness.verdict.faults import CaseRun
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.exchange import Exchange, encode_json
from llmconform.reports.model.escaping import for_log, one_line, print_error, printable
from llmconform.reports.model.reproduction import Reproduction
from llmconform.reports.terminal.check import Progress, dry_run_text, finding_lines
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, CaseLog, Transmit
from llmconform.suites.driver.gate import Gate
from llmconform.suites.driver.lifecycle import finish_run
from llmconform.suites.driver.plan import CheckPlan
from llmconform.suites.driver.selection import (
    Case,
    as_case,
    cases_in,
    is_whole_run_test,
    loading_problem,
    select,
)

UPSTREAM = "upstream"  # the area whose cases need a gateway
PUPPET_TOKENS = 128  # added to limits that were set for a model with a large vocabulary
CASE = pytest.StashKey[tuple[Case, CaseLog]]()
CLIENT = pytest.StashKey[Client]()
Report = Generator[None, pytest.TestReport, pytest.TestReport]


class SessionState(TypedDict, total=False):
    """The facts that the end of a run needs. It is a dict, which an xdist worker can send back."""

    problem: str  # why the run cannot go on
    rules: list[str]  # the ids of all rules, with those that users' case files declare
    left_out: list[str]  # the ids of the cases that the options did not choose


class CaseRunner:
    """A pytest plugin that runs the cases and stores their results."""

    def __init__(
        self,
        config: pytest.Config,
        plan: CheckPlan,
        run: Run,
        loop_thread: LoopThread,
        senders: list[Sender],
        through_puppet: Callable[[TargetInfo, CaseLog], Transmit] | None = None,
    ) -> None:
        self.plan, self.run = plan, run
        self._options, self._loop_thread = config.option, loop_thread
        self._senders = {sender.connection.label: sender for sender in senders}
        self._through_puppet = through_puppet
        baseline = None if self._options.dry_run else self._options.baseline
        baselines = baselines_by_target(open_run(baseline), run) if baseline and senders else {}
        infos = run.manifest.targets
        self._infos = {info.name: info for info in infos}
        self._gates = {info.name: Gate(run, info, baselines.get(info.name)) for info in infos}
        self.state: SessionState = getattr(config, "workeroutput", {}).setdefault("llmconform", {})

    def client_for(self, item: pytest.Item) -> Client:
        case, log = item.stash[CASE]
        connection = self._senders[case.target].connection
        config = connection.provider.config
        if lacking := config.lacks.intersection(case.features):
            raise CaseEnded(Outcome.UNSUPPORTED, f"declared to lack {', '.join(sorted(lacking))}")
        seed, optional = self._options.seed, bool(case.features)
        capabilities, has_puppet = connection.capabilities, bool(self._through_puppet)
        if has_puppet:
            capabilities = replace(capabilities, reasoning_budget=PUPPET_TOKENS)
        item.stash[CLIENT] = Client(config, capabilities, seed, log, optional, has_puppet)
        return item.stash[CLIENT]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if (case := as_case(item)) is None:
            return (yield)
        sender = self._senders[case.target]
        log = CaseLog(
            transmit=lambda request, until: self._loop_thread.call(
                sender.send(request, until, case.id)
            ),
            store=lambda exchange: self.run.add_exchange(exchange, case.target, case.id),
        )
        if self._through_puppet:
            log.transmit = self._through_puppet(self._infos[case.target], log)
        item.stash[CASE] = case, log
        try:
            return (yield)
        finally:
            del item.stash[CASE]  # pytest keeps every item, and replies can be large
            if CLIENT in item.stash:
                del item.stash[CLIENT]

    def pytest_exception_interact(
        self, node: pytest.Collector, call: pytest.CallInfo[Any], report: pytest.CollectReport
    ) -> None:
        if call.when != "collect" or call.excinfo is None:
            return
        self.state["problem"] = one_line(loading_problem(node, call.excinfo.value))
        if isinstance(call.excinfo.value, SetupError):
            report.longrepr = self.state["problem"]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        cases = cases_in(items)
        try:
            self._check_waivers()
            chosen = self._choose(list(cases.values()))
        except SetupError as error:
            self.state.setdefault("problem", str(error))
            items.clear()
            return
        dropped = {item for item, case in cases.items() if case.id not in chosen}
        config.hook.pytest_deselected(items=list(dropped))
        order = {label: place for place, label in enumerate(self._senders)}
        kept = (item for item in items if item not in dropped)

        def place(item: pytest.Item) -> tuple[bool, int, bool]:
            """Sorts by target, with upstream cases last: a gateway may drop a failed upstream."""
            if not (case := cases.get(item)):
                return False, -1, False
            is_early = self._gates[case.target].runs_first(case.id)
            return case.area == UPSTREAM, order[case.target], not is_early

        items[:] = sorted(kept, key=place)
        self.state["rules"] = sorted(RULES)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        """Notes the cases that were left out, which a gate must tell from missing ones."""
        self.state.setdefault("left_out", []).extend(case.id for case in cases_in(items).values())

    def drop_inexpressible(self, items: list[pytest.Item]) -> None:
        """Drops the cases that a target's API cannot express, so that they lower no score."""
        api_of = {target.label: target.config.dialect for target in self.plan.targets}
        cases = cases_in(items)
        dropped = {item for item, case in cases.items() if api_of[case.target] not in case.dialects}
        items[:] = [item for item in items if item not in dropped]
        if dropped and not items:
            needed = sorted({name for case in cases.values() for name in case.dialects})
            self.state.setdefault("problem", f"The cases chosen need --api {' or '.join(needed)}.")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Report:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if CASE in item.stash and (call.when == "call" or (call.when == "setup" and error)):
            case, log = item.stash[CASE]
            try:
                result, exchanges = self._settle(
                    item, self._case_run(case, log, error, call.duration)
                )
                self._update_report(report, result, exchanges, error)
                self.run.add_result(result)
            except SetupError as disk_error:
                error = disk_error
        if isinstance(error, SetupError):
            self.state["problem"] = item.session.shouldstop = one_line(str(error))
        if is_whole_run_test(item):
            report.__dict__["llmconform_whole_run"] = True
            if isinstance(error, Exception):  # a crash, so the run is not whole
                self.state.setdefault("problem", one_line(f"{item.name} raised {error!r}"))
        return report

    def _settle(self, item: pytest.Item, first: CaseRun) -> tuple[CaseResult, list[Exchange]]:
        """Returns a case's result and all its exchanges, after any further runs that it needs."""
        (case, log), exchanges = item.stash[CASE], list(first.exchanges)

        def again() -> CaseRun:
            if self._options.dry_run or CLIENT not in item.stash:
                return first
            item.stash[CLIENT].log = fresh = CaseLog(log.transmit, log.store)
            call = pytest.CallInfo.from_call(
                item.runtest, "call", (KeyboardInterrupt, pytest.exit.Exception)
            )
            other = self._case_run(case, fresh, call.excinfo and call.excinfo.value, call.duration)
            exchanges.extend(other.exchanges)
            return other

        gate = self._gates[case.target]
        result, _, findings = gate.settle(first, again, built_in=case.built_in)
        ending = None if result.exercised else result.outcome
        outcome = decide_outcome(findings, ending, strict=self.plan.strict)
        return replace(result, findings=findings, outcome=outcome), exchanges

    def _case_run(
        self, case: Case, log: CaseLog, error: BaseException | None, seconds: float
    ) -> CaseRun:
        """Returns one run of a case, whose outcome says only how it ended."""
        ending, reason = _ending(log, error, bool(self.plan.puppet))
        may_refuse = case.keyword or (isinstance(error, CaseEnded) and error.always_optional)
        required = case.features and set(case.features) <= set(self.plan.require)
        if ending == Outcome.UNSUPPORTED and required and not may_refuse:
            log.report("case.required-feature", f"{', '.join(case.features)}: {reason}")
        result = CaseResult(
            case.target,
            case.id,
            ending or Outcome.PASS,
            title=case.title,
            reason=reason,
            features=case.features,
            keyword=case.keyword,
            exchanges=[reply.exchange.id for reply in log.replies],
            timings=log.timings(),
            flaky=bool(log.mended),
            throttled=dict(log.throttled),
            tests_model=log.tests_model and not (self.plan.upstream or self.plan.puppet),
            seconds=round(seconds, 3),
            answers=answers_in(had_to_succeed(log.replies), log.right),
            shown=features_shown(case.features, had_to_succeed(log.replies)),
        )
        exchanges = [reply.exchange for reply in log.replies]
        return CaseRun(result, exchanges, log.final_findings())

    def _update_report(
        self,
        report: pytest.TestReport,
        result: CaseResult,
        exchanges: list[Exchange],
        error: object,
    ) -> None:
        """Rewrites pytest's report to match the case's outcome."""
        report.__dict__["llmconform_result"] = encode_json(asdict(result))
        reason = for_log(f"{result.outcome}: {one_line(result.reason)}")
        match result.outcome:
            case Outcome.PASS | Outcome.WARN:
                report.outcome, report.longrepr = "passed", None
            case Outcome.FAIL:
                report.outcome, report.longrepr = "failed", self._failure_text(result, exchanges)
            case Outcome.WAIVED:
                report.outcome, report.longrepr = "skipped", None
                report.wasxfail = next(f.waived for f in result.findings if f.waived is not None)
            case Outcome.ERROR:
                crashed = not isinstance(error, CaseEnded | SetupError)
                report.outcome = "failed"
                report.longrepr = printable(report.longreprtext) if crashed else reason
            case _:
                path, line, _ = report.location
                report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, reason)

    def _failure_text(self, result: CaseResult, exchanges: list[Exchange]) -> str:
        failing = [f for f in result.findings if f.fails(self.plan.strict)]
        lines = [line for finding in failing for line in finding_lines(finding)]
        info = self._infos[result.target]
        sent = {exchange.id: exchange for exchange in exchanges}
        if line := Reproduction(self.run.manifest, sent, info, result, failing[0]).shortest:
            lines += ["", printable(line)]
        return for_log("\n".join(lines))

    def _choose(self, cases: list[Case]) -> set[str]:
        chosen = select(cases, self._options)
        if Feature.TOOLS in self.plan.require:
            own = [c.id for c in cases if c.id in chosen and Feature.TOOLS in c.features]
            for unforced, other_form in UNFORCED_CASES.items():
                if any(other_form not in case.partition("[")[2] for case in own):
                    chosen.add(unforced)
        if self.plan.upstream and not self._options.dry_run:
            return chosen
        usable = chosen - {case.id for case in cases if case.area == UPSTREAM}
        if chosen and not usable:
            raise SetupError("The cases of the area upstream run only with --upstream PORT.")
        return usable

    def _check_waivers(self) -> None:
        """Refuses waivers of unknown rules. Call it after collection, which may declare rules."""
        for waiver in self.plan.waivers:
            if waiver.rule not in RULES:
                hint = suggestion(waiver.rule, RULES)
                raise SetupError(f"A waiver names the unknown rule {waiver.rule!r}.{hint}")


def _ending(
    log: CaseLog, error: BaseException | None, has_puppet: bool
) -> tuple[Outcome | None, str]:
    """Returns the outcome and reason of a case that ended early, or None if findings decide."""
    match error:
        # A puppet's rules know whether it had anything to say.
        case None if not has_puppet and said_nothing(had_to_succeed(log.replies)):
            return Outcome.INCONCLUSIVE, "the model said nothing"
        case None:
            return (None, "") if log.replies else (Outcome.INCONCLUSIVE, "the case sent nothing")
        case CaseEnded():
            return error.outcome, str(error)
        case AssertionError() | pytest.fail.Exception():
            log.report("case.assertion", str(error).partition("\n")[0] or "an assert failed")
            return None, ""
        case pytest.skip.Exception():
            return Outcome.INCONCLUSIVE, str(error)
        case SetupError():
            return Outcome.ERROR, str(error)
    return Outcome.ERROR, f"the case raised {error!r}"[:500]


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
            all_ended = self._ended_tests == session.testscollected
            try:
                status = self._close(whole=all_ended and not problem)
            except SetupError as error:
                problem = problem or str(error)
        else:
            self._run.discard()
            problem = problem or "No case ran."
        session.exitstatus = status
        if self._pytest_is_silent and self._closing_text:
            print(self._closing_text, flush=True)
        if problem:
            print_error(problem)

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
