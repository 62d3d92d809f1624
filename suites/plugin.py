"""The pytest plugin: its options, marks and fixtures. Load it with `-p llmconform.suites.plugin`.

Until a provider is named it does nothing else, and imports nothing heavy.
"""

import inspect
import sys
import warnings
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, NoReturn

import pytest

from llmconform.harness.bench.options import add_bench_options
from llmconform.harness.config.options import NO_PROVIDER, add_check_options
from llmconform.harness.fidelity.options import add_fidelity_options
from llmconform.providers.config.typed_keys import without_keys
from llmconform.providers.core.errors import SetupError
from llmconform.reports.text.escaping import one_line
from llmconform.suites.driver.selection import (
    OWN_RUNS,
    TARGET_MARK,
    as_case,
    fills_a_run,
    has_no_input,
)

if TYPE_CHECKING:
    from llmconform.harness.config.targets import Target
    from llmconform.harness.store.run import Run
    from llmconform.suites.client import Client
    from llmconform.suites.driver.runner import CaseRunner

MARKS = (
    "quick(variant): the case, or one variant of it, is part of --quick",
    "feature(*names): the case needs these optional features",
    "dialects(*names): the case runs only in these APIs",
    "keyword(name): the JSON Schema keyword that the case probes",
    "benchmark: a load test, which runs only with -m benchmark",
    "fidelity: a comparison with a recorded reference, which runs only with -m fidelity",
)
RUNNER: "pytest.StashKey[CaseRunner]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if isinstance(config := pluginmanager.get_plugin("pytestconfig"), pytest.Config):
        _mask_complaints(parser, config)
    # pytest has a --strict of its own, which here also makes SHOULD rules fail.
    add_check_options(parser.getgroup("llmconform", "LLM conformance").addoption)
    load = parser.getgroup("llmconform-bench", "LLM load, with -m benchmark")
    add_bench_options(load.addoption, trace_flag="--load-trace")  # pytest has a --trace
    add_fidelity_options(parser.getgroup("llmconform-fidelity", "with -m fidelity").addoption)


def _mask_complaints(parser: pytest.Parser, config: pytest.Config) -> None:
    """Masks keys in pytest's complaints about options, for which it has no hook."""
    complain = parser.optparser.error

    def error(message: str) -> NoReturn:
        complain(without_keys(message, config.invocation_params.args))

    parser.optparser.error = error  # type: ignore[method-assign]


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Masks a key that pytest took for the name of a file."""
    try:
        return (yield)
    except pytest.UsageError as error:
        typed = session.config.invocation_params.args
        error.args = tuple(without_keys(str(line), typed) for line in error.args)
        raise


def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Connects before pytest prints anything, so that a set-up mistake takes one line."""
    only_lists = ("help", "version", "markers", "collectonly", "showfixtures")
    if not config.getoption("provider") or any(config.getoption(o, None) for o in only_lists):
        return None
    from llmconform.suites.driver.startup import start

    try:
        config.stash[RUNNER] = start(config)
    except SetupError as error:
        print(f"llmconform: {one_line(str(error))}", file=sys.stderr)
        return 2
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # No fixture of ours is async, so a project need not choose a loop scope on our account.
    warnings.filterwarnings("ignore", '.* "asyncio_default_fixture_loop_scope" is unset')
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj: object) -> None:
    """Lets an async case run under any `asyncio_mode`."""
    if inspect.iscoroutinefunction(obj) and "client" in inspect.signature(obj).parameters:
        pytest.mark.asyncio(obj)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "target_label" in metafunc.fixturenames:
        runner = metafunc.config.stash.get(RUNNER, None)
        labels = [target.label for target in runner.plan.targets] if runner else [""]
        ids = [TARGET_MARK + label.replace(TARGET_MARK, " ") for label in labels]
        metafunc.parametrize("target_label", labels, ids=ids)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    unasked = [mark for mark in OWN_RUNS if mark not in config.getoption("markexpr")]
    dropped = {item for item in items if fills_a_run(item, unasked) or has_no_input(item)}
    items[:] = [item for item in items if item not in dropped]
    config.hook.pytest_deselected(items=list(dropped))
    yield
    if runner := config.stash.get(RUNNER, None):
        _keep_what_can_be_said(items, runner)


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    """A gate must tell a case that was left out from one that has gone missing."""
    for item in items:
        if (runner := item.config.stash.get(RUNNER, None)) and (case := as_case(item)):
            runner.news.setdefault("left_out", []).append(case.id)


def _keep_what_can_be_said(items: list[pytest.Item], runner: "CaseRunner") -> None:
    """A case that a target's API cannot say is no case of that target, and lowers no score."""
    spoken = {target.label: target.config.dialect for target in runner.plan.targets}
    cases = {item: as_case(item) for item in items}
    unsaid = {
        i: case for i, case in cases.items() if case and spoken[case.target] not in case.dialects
    }
    items[:] = [item for item in items if item not in unsaid]
    if unsaid and not items:
        needed = sorted({name for case in unsaid.values() for name in case.dialects})
        runner.news.setdefault("problem", f"The cases chosen need --api {' or '.join(needed)}.")


def pytest_runtestloop(session: pytest.Session) -> None:
    """Among other tests, cases skip when no provider is named. Alone, they would judge nothing."""
    only_ours = all(as_case(item) or fills_a_run(item) for item in session.items)
    idle = RUNNER not in session.config.stash and not session.config.getoption("collectonly")
    if session.items and only_ours and idle:
        pytest.exit(NO_PROVIDER, returncode=2)


def _runner(request: pytest.FixtureRequest) -> "CaseRunner":
    if RUNNER not in request.config.stash:
        pytest.skip(NO_PROVIDER)
    return request.config.stash[RUNNER]


@pytest.fixture
def client(request: pytest.FixtureRequest, target_label: str) -> "Client":
    """Talks to one provider, and judges every reply. A case runs once for each provider."""
    return _runner(request).client_for(request.node)


@pytest.fixture(params=[False, True], ids=["plain", "stream"])
def stream(request: pytest.FixtureRequest) -> bool:
    """Runs a case twice, to be passed on as `stream=stream`."""
    return bool(request.param)


@pytest.fixture
def targets(request: pytest.FixtureRequest) -> "list[Target]":
    """Every provider named, for a load or fidelity test."""
    return _runner(request).plan.targets


@pytest.fixture
def run(request: pytest.FixtureRequest) -> "Run":
    """The run folder, for a load or fidelity test."""
    return _runner(request).run
