"""The real suites against the scripted provider over HTTP: no false alarm, and no fault missed."""

import os
import random
import shlex
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.results import Outcome
from llmconform.harness.rules import RULES, judge
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.compare import compare
from llmconform.harness.verdict.compare_cases import Change
from llmconform.harness.verdict.criteria import feature_works
from llmconform.harness.verdict.summary import summarise
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Exchange, Read
from llmconform.providers.scripted.faults import FAULTS, MODES
from llmconform.reports.model.reproduction import Reproduction
from tests.providers.scripted import matrix
from tests.providers.scripted.matrix import MATRIX
from tests.support.commands import LLMCONFORM, REPOSITORY, run
from tests.support.loopback import scripted, served
from tests.support.runs import providers_of
from tests.support.sampling import EVERY_FAULT, SEED, is_sampled
from tests.support.verdicts import broken, results_of

KEY = "dummy-key"
ENVIRONMENT = os.environ | {"KEY": KEY}
CHECK = [*LLMCONFORM, "check"]
DECLARED = ["--provider-option=grammar_field=grammar", "--provider-option=regex_field=regex"]
NOT_WHILE_REASONING = {"completions", "logit-bias", "logprobs", "penalties", "stop"}
# Modes share a run unless one would hide what another does. With each, what it takes away.
SEPARATE_MODES = {
    ("adaptive-reasoning-model",): NOT_WHILE_REASONING,
    ("drifting-model",): set(),
    ("minimal-server",): set(Feature) - {"developer-role", "message-names", "models"},
    ("reasoning-model",): NOT_WHILE_REASONING,
    ("sloppy-model", "refusal-under-json-schema"): {"structured"},
    ("tools-need-reasoning-off",): NOT_WHILE_REASONING,
    ("weak-model",): {"tools"},  # it calls only when it is forced to
}
COMBINED_MODES = tuple(name for name in MODES if not any(name in modes for modes in SEPARATE_MODES))
ONLY_ON_CHAT = {"adaptive-reasoning-model", "tools-need-reasoning-off"}


def against(servers, command, folder, server_key=KEY, keep_serving=None):
    """Runs the suites on a server for each label and its switches."""
    with ExitStack() as own:
        stack = keep_serving or own
        targets = [
            f"--provider={label}={stack.enter_context(served(scripted(*switches), server_key))}"
            for label, switches in servers.items()
        ]
        options = [*targets, *DECLARED, "--api-key-env=KEY", f"--out={folder / 'run'}"]
        done = run(*command, *options, cwd=REPOSITORY, env=ENVIRONMENT, timeout=900)
    return results_of(done, folder / "run")


@pytest.fixture(scope="module")
def faulty_run(tmp_path_factory):
    """Runs all the rows of an API at once, as starting the suites costs far more than a case."""
    command = [sys.executable, "-m", "pytest", "suites", "--tb=no", "-p", matrix.__name__]
    command.append("--case=*")  # which names the cases of clients too

    @cache
    def in_dialect(dialect, with_second_fault=False):
        servers = {row.fault: [row.fault] for row in MATRIX if row.dialect == dialect}
        if with_second_fault:
            servers = {one: [one, second_fault(one, dialect)] for one in servers if is_sampled(one)}
        folder = tmp_path_factory.mktemp(dialect)
        # Two faults together can leave a request unanswered.
        options = [f"--api={dialect}", *["--request-timeout=10"] * with_second_fault]
        results = against(servers, [*command, *options], folder, keep_serving=stack)
        return Run.open(folder / "run"), results

    with ExitStack() as stack:
        yield in_dialect


def second_fault(fault, dialect):
    """Draws another fault that acts in the same cases, and so is likely to hide this one."""
    rows = [row for row in MATRIX if row.dialect == dialect]
    areas = {row.case.partition("/")[0] for row in rows if row.fault == fault}
    near = {row.fault for row in rows if row.case.partition("/")[0] in {*areas, "streaming"}}
    return random.Random(f"{SEED} {fault}").choice(sorted(near - {fault}))


def shell(line, folder):
    return subprocess.run(
        "sh", input=line.encode(), capture_output=True, cwd=folder, env=ENVIRONMENT, timeout=120
    )


def as_printed(output, original):
    """Reads the last reply that `curl -i` printed, with the original's expectation."""
    head, _, body = output[output.rindex(b"HTTP/1.1 ") :].partition(b"\r\n\r\n")
    status, *fields = head.decode().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in fields)}
    reads = [Read(None, body)]
    return Exchange(
        original.request, int(status.split()[1]), headers, reads, expect=original.expect
    )


@pytest.mark.slow
@pytest.mark.parametrize("api", DIALECTS)
def test_without_a_fault_every_case_passes(api, tmp_path):
    results = against({"plain": []}, [*CHECK, f"--api={api}"], tmp_path)
    assert {r.case: r.reason for r in results if r.outcome != Outcome.PASS} == {}
    assert len(results) >= 200


@pytest.mark.slow
@pytest.mark.parametrize("modes", [*SEPARATE_MODES, COMBINED_MODES], ids=lambda modes: modes[0])
def test_what_is_odd_but_legal_passes_with_its_features_at_work(modes, tmp_path):
    api = "chat" if modes[0] in ONLY_ON_CHAT else "all"
    if api == "all" and modes != COMBINED_MODES and not EVERY_FAULT:
        api = random.Random(f"{SEED} {modes}").choice(list(DIALECTS))
    results = against({"odd": modes}, [*CHECK, f"--api={api}"], tmp_path)
    assert broken(results) == set()
    assert [result.case for result in results if result.outcome == Outcome.ERROR] == []
    for target in summarise(Run.open(tmp_path / "run")).targets:
        tried = {feature for result in target.results for feature in result.features}
        not_working = {feature for feature in tried if not feature_works(feature, target.results)}
        assert (target.verdict, not_working - SEPARATE_MODES.get(modes, set())) == ("passed", set())


@pytest.mark.slow
@pytest.mark.parametrize("row", MATRIX, ids=lambda row: f"{row.dialect}:{row.fault}:{row.rule}")
def test_a_fault_is_reported_under_its_rule_and_reproduces(row, faulty_run, tmp_path):
    """Runs the curl line if one reply shows the fault. Otherwise a sample runs the command."""
    stored, results = faulty_run(row.dialect)
    own = [result for result in results if row.covers(result.target, result.case)]
    assert row.rule in broken(own)
    result, finding = next((r, f) for r in own for f in r.findings if f.rule == row.rule)
    target = next(info for info in stored.manifest.targets if info.name == result.target)
    reproduction = Reproduction(stored.manifest, stored.exchanges, target, result, finding)
    last = reproduction.exchanges[-1]
    if RULES[row.rule].check and not (last.failure or last.request.socket):
        again = as_printed(shell(reproduction.script(), tmp_path).stdout, last)
        assert row.rule in {found.rule for found in judge(Reply(again), sdk=False)}
    elif is_sampled(row.fault):
        line = reproduction.command.replace("llmconform", shlex.join(LLMCONFORM), 1)
        assert row.rule in broken(
            results_of(shell(f"{line} --out run", tmp_path), tmp_path / "run")
        )


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_fault_has_a_cell_and_each_such_cell_leads_to_a_case_with_it(dialect, faulty_run):
    wrong = []
    for provider in providers_of(faulty_run(dialect)[0]):
        reached = set()
        for name, cell in provider.features.items():
            own = {one.broken.rule for one in provider.faults if name in provider.blamed(one)}
            shown = {finding.rule for case in cell.cases for finding in case.findings}
            reached |= shown if cell.health.tone == "bad" else set()
            if cell.health.tone == "bad" and not (
                shown >= own and all(c.findings for c in cell.cases)
            ):
                wrong.append((provider.name, name))
        wrong += [
            (provider.name, f.broken.rule) for f in provider.faults if f.broken.rule not in reached
        ]
    assert wrong == []


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_adding_a_second_fault_never_makes_the_first_one_fixed(dialect, faulty_run):
    comparison = compare(faulty_run(dialect)[0], faulty_run(dialect, with_second_fault=True)[0])
    rows = [row for row in MATRIX if row.dialect == dialect and is_sampled(row.fault)]
    first = {(row.label, row.rule): row.fault for row in rows}
    seen = [
        (first[key], item)
        for target in comparison.targets
        for item in target.faults
        if (key := (target.name, item.fault.rule)) in first
    ]
    assert {fault for fault, _ in seen} == set(first.values())
    fixed = [(fault, item.fault) for fault, item in seen if item.change is Change.FIXED]
    assert [(fault, second_fault(fault, dialect), str(gone)) for fault, gone in fixed] == []


@pytest.mark.slow
def test_a_server_that_takes_any_key_is_reported(tmp_path):
    results = against({"open": []}, [*CHECK, "--case=errors/wrong-key"], tmp_path, server_key=None)
    assert broken(results) == {"error.wrong-key"}


def test_the_matrix_has_every_fault():
    assert {row.fault for row in MATRIX} == FAULTS.keys()
    assert [row for row in MATRIX if not FAULTS[row.fault].applies_to(row.dialect)] == []


def test_every_rule_that_takes_several_requests_is_fired():
    rules = [rule for rule in RULES.values() if rule.check is None and rule.area != "case"]
    declared = {rule.id for rule in rules if rule.level.is_fault}
    assert declared - {row.rule for row in MATRIX} == {
        "error.wrong-key",
        "messages.bearer-key",
        "messages.x-api-key",
        "tool.standard-history",
        "sdk.helpers",
    }  # tested apart
