"""Listing cases, running again what failed, and looking at one finding."""

import json

import pytest

from llmconform.harness.store.run import Run
from tests.support.commands import llmconform

pytestmark = pytest.mark.slow
FAULTY = "s=scripted:tools-id-empty,sse-done-missing"


def cases_of(folder):
    return {result.case: result for result in Run.open(folder).results()}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "failed"
    options = ("--quick", "--area=tools,chat", "--seed=7", "--out", folder)
    assert llmconform("check", "--provider", FAULTY, *options).returncode == 1
    return folder


def test_the_cases_listed_are_those_that_run(failed):
    listing = llmconform("cases", "--quick", "--area=tools,chat", "--json")
    listed = [json.loads(line) for line in listing.stdout.splitlines()]
    titles = {case["id"]: case["title"] for case in listed if "chat" in case["apis"]}
    assert titles == {case: result.title for case, result in cases_of(failed).items()}


def test_a_case_file_that_does_not_load_is_named(tmp_path):
    (tmp_path / "test_own.py").write_text("import nothing_of_the_kind")
    listing = llmconform("cases", "test_own.py", cwd=tmp_path)
    assert (listing.returncode, listing.stdout) == (2, "")
    assert "test_own.py: ModuleNotFoundError" in listing.stderr


def test_a_rerun_after_a_fix_is_compared_with_the_whole_baseline(failed, tmp_path):
    again = ("--rerun", failed, "--baseline", failed, "--out", tmp_path / "run")
    done = llmconform("check", "--provider=s=scripted", *again)
    before = cases_of(failed)
    wanted = {case for case, result in before.items() if result.outcome == "fail"}
    assert set(cases_of(tmp_path / "run")) == wanted < set(before)
    assert Run.open(tmp_path / "run").manifest.seed == 7
    assert done.returncode == 0
    assert f"{len(wanted)} of the baseline's {len(before)} cases are compared" in done.stdout


def test_a_rerun_of_one_rule(failed):
    listing = llmconform("cases", "--rerun", failed, "--rule=tool.id", "--json").stdout
    broke = {
        case
        for case, result in cases_of(failed).items()
        if any(finding.rule == "tool.id" for finding in result.findings)
    }
    assert {json.loads(line)["id"] for line in listing.splitlines()} == broke != set()


def test_a_rule_that_did_not_break_is_an_error(failed):
    done = llmconform("check", "--provider=scripted", "--rerun", failed, "--rule=tool.ids")
    assert done.returncode == 2
    assert "broke tool.ids. Did you mean 'tool.id'?" in done.stderr


def test_show_prints_the_summary_of_the_latest_run_as_it_was_stored(failed):
    shown = llmconform("show", failed.parent, "--json")
    assert (shown.returncode, shown.stdout) == (1, (failed / "summary.json").read_text())


def test_show_leads_from_a_case_to_the_bytes_of_an_exchange(failed):
    result = next(result for result in cases_of(failed).values() if result.outcome == "fail")
    exchange = Run.open(failed).exchanges[result.findings[0].exchange]
    assert exchange.id in llmconform("show", failed, result.case).stdout
    shown = llmconform("show", failed, exchange.id).stdout
    assert all(line in shown for line in exchange.body.decode().splitlines())
    assert result.findings[0].message in shown
