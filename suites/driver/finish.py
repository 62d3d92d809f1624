"""Follows a run from the leading process, then closes its folder and sets the exit status."""

import json
import sys
from collections.abc import Generator
from typing import Any

import pytest

from llmconform.harness.lifecycle.end_run import end_run
from llmconform.harness.results import CaseResult, Outcome
from llmconform.harness.store.run import load_result
from llmconform.providers.core.errors import SetupError
from llmconform.reports.finish_run import close_run
from llmconform.reports.terminal.check import Progress, dry_run_text
from llmconform.reports.text.escaping import for_log, one_line, printable
from llmconform.suites.driver.runner import CaseRunner


class Conclusion:
    def __init__(self, config: pytest.Config, runner: CaseRunner) -> None:
        self._config, self._run, self._news = config, runner.run, runner.news
        self._progress: Progress | None = None
        self._started_tests = self._ended_tests = 0
        self._other_test_failed = False
        self._closing_text = ""

    @property
    def _speaks_alone(self) -> bool:
        """`llmconform check` turns pytest's own output off."""
        return not self._config.pluginmanager.has_plugin("terminalreporter")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._speaks_alone and not self._config.option.dry_run:
            self._progress = Progress(
                self._run.manifest.targets,
                len(session.items),
                verbose=self._config.getoption("each_case", False),
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._started_tests += report.when == "setup"
        self._ended_tests += report.when == "teardown"
        result = _result_in(report)
        # The run's verdict speaks for the load test or the fidelity test that fills it.
        fills_run = getattr(report, "llmconform_fills_run", False)
        self._other_test_failed |= report.failed and result is None and not fills_run
        if result and self._progress:
            self._progress.show(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        result = _result_in(report)
        return ("error", "E", "ERROR") if result and result.outcome == Outcome.ERROR else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._news.update(getattr(node, "workeroutput", {}).get("llmconform", {}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._progress:
            self._progress.clear()
        problem, status = self._news.get("problem"), 2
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
        if self._speaks_alone and self._closing_text:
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
        self._run.manifest.rules = self._news.get("rules", [])
        self._run.manifest.left_out = sorted(set(self._news.get("left_out", [])))
        end_run(self._run, whole=whole, baseline=options.baseline)
        self._closing_text, status = close_run(
            self._run, junit=options.junit, markdown=options.markdown
        )
        return 1 if self._other_test_failed else status


def _result_in(report: pytest.TestReport) -> CaseResult | None:
    stored = getattr(report, "llmconform_result", None)
    return load_result(json.loads(stored)) if stored else None
