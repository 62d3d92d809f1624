"""Runs the cases: selects them, gives each a client, and records what became of it."""

from collections.abc import Generator
from dataclasses import asdict
from typing import Any, TypedDict

import pytest

from llmconform.harness.results import CaseResult, Outcome, decide_outcome
from llmconform.harness.rules import RULES
from llmconform.harness.sending.loop_thread import LoopThread
from llmconform.harness.sending.sender import Sender
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.criteria import (
    answers_in,
    features_shown,
    had_to_succeed,
    said_nothing,
)
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.exchange import encode_json
from llmconform.reports.model.escaping import for_log, one_line, printable
from llmconform.reports.model.reproduction import Reproduction
from llmconform.reports.terminal.check import finding_lines
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, CaseLog
from llmconform.suites.driver.plan import CheckPlan
from llmconform.suites.driver.selection import (
    Case,
    as_case,
    is_whole_run_test,
    loading_problem,
    select,
)

UPSTREAM = "upstream"  # the area whose cases need a gateway
CASE = pytest.StashKey[tuple[Case, CaseLog]]()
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
    ) -> None:
        self.plan, self.run = plan, run
        self._options, self._loop_thread = config.option, loop_thread
        self._senders = {sender.connection.label: sender for sender in senders}
        self.state: SessionState = getattr(config, "workeroutput", {}).setdefault("llmconform", {})

    def client_for(self, item: pytest.Item) -> Client:
        case, log = item.stash[CASE]
        connection = self._senders[case.target].connection
        config = connection.provider.config
        if lacking := config.lacks.intersection(case.features):
            raise CaseEnded(Outcome.UNSUPPORTED, f"declared to lack {', '.join(sorted(lacking))}")
        return Client(config, connection.capabilities, self._options.seed, log, bool(case.features))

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
        item.stash[CASE] = case, log
        try:
            return (yield)
        finally:
            del item.stash[CASE]  # pytest keeps every item, and replies can be large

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
        cases = {item: case for item in items if (case := as_case(item))}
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

        def place(item: pytest.Item) -> tuple[bool, int]:
            """Sorts by target, with upstream cases last: a gateway may drop a failed upstream."""
            case = cases.get(item)
            return (case.area == UPSTREAM, order[case.target]) if case else (False, -1)

        items[:] = sorted(kept, key=place)
        self.state["rules"] = sorted(RULES)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Report:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if CASE in item.stash and (call.when == "call" or (call.when == "setup" and error)):
            case, log = item.stash[CASE]
            result = self._result(case, log, error, call.duration)
            self._update_report(report, result, log, error)
            try:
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

    def _result(
        self, case: Case, log: CaseLog, error: BaseException | None, seconds: float
    ) -> CaseResult:
        ending, reason = _ending(log, error)
        may_refuse = case.keyword or (isinstance(error, CaseEnded) and error.always_optional)
        required = case.features and set(case.features) <= set(self.plan.require)
        if ending == Outcome.UNSUPPORTED and required and not may_refuse:
            log.report("case.required-feature", f"{', '.join(case.features)}: {reason}")
        findings = apply_waivers(log.final_findings(), self.plan.waivers, case.target, case.id)
        return CaseResult(
            case.target,
            case.id,
            decide_outcome(findings, ending, strict=self.plan.strict),
            title=case.title,
            reason=reason,
            features=case.features,
            keyword=case.keyword,
            findings=findings,
            exchanges=[reply.exchange.id for reply in log.replies],
            timings=log.timings(),
            flaky=log.flaky,
            throttled=dict(log.throttled),
            tests_model=log.tests_model and not self.plan.upstream,  # which has no real model
            seconds=round(seconds, 3),
            answers=answers_in(had_to_succeed(log.replies)),
            shown=features_shown(case.features, had_to_succeed(log.replies)),
        )

    def _update_report(
        self, report: pytest.TestReport, result: CaseResult, log: CaseLog, error: object
    ) -> None:
        """Rewrites pytest's report to match the case's outcome."""
        report.__dict__["llmconform_result"] = encode_json(asdict(result))
        reason = for_log(f"{result.outcome}: {one_line(result.reason)}")
        match result.outcome:
            case Outcome.PASS | Outcome.WARN:
                report.outcome, report.longrepr = "passed", None
            case Outcome.FAIL:
                report.outcome, report.longrepr = "failed", self._failure_text(result, log)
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

    def _failure_text(self, result: CaseResult, log: CaseLog) -> str:
        failing = [f for f in result.findings if f.gates(self.plan.strict) and f.waived is None]
        lines = [line for finding in failing for line in finding_lines(finding)]
        info = next(info for info in self.run.manifest.targets if info.name == result.target)
        sent = {reply.exchange.id: reply.exchange for reply in log.replies}
        if line := Reproduction(self.run.manifest, sent, info, result, failing[0]).shortest:
            lines += ["", printable(line)]
        return for_log("\n".join(lines))

    def _choose(self, cases: list[Case]) -> set[str]:
        chosen = select(cases, self._options)
        if self.plan.upstream and not self._options.dry_run:
            return chosen
        usable = chosen - {case.id for case in cases if case.area == UPSTREAM}
        if chosen and not usable:
            raise SetupError("The cases of the area upstream run only with --upstream PORT.")
        return usable

    def _check_waivers(self) -> None:
        """Refuses waivers of unknown rules. Call it after collection, which may declare rules."""
        for rule in (waiver.rule for waiver in self.plan.waivers):
            if rule not in RULES:
                raise SetupError(
                    f"A waiver names the unknown rule {rule!r}.{suggestion(rule, RULES)}"
                )


def _ending(log: CaseLog, error: BaseException | None) -> tuple[Outcome | None, str]:
    """Returns the outcome and reason of a case that ended early, or None if findings decide."""
    match error:
        case None if said_nothing(had_to_succeed(log.replies)):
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
