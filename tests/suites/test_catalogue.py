"""The cases as a whole: their ids, which waivers and baselines refer to, and the example."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from llmconform.suites import test_sdk as sdk
from tests.support.commands import REPOSITORY, llmconform, run, summary_of
from tests.support.scripted_client import scripted_client, verdict

LIST_CASES = """
import dataclasses, json, sys, pytest
from llmconform.suites.driver.selection import as_case

class Lister:
    def pytest_collection_finish(self, session):
        cases = filter(None, map(as_case, session.items))
        print(json.dumps([dataclasses.asdict(case) for case in cases]), file=sys.stderr)

sys.exit(pytest.main(["suites", "--collect-only", "-p", "no:cacheprovider"], [Lister()]))
"""


@pytest.fixture(scope="module")
def cases():
    return json.loads(run(sys.executable, "-c", LIST_CASES, cwd=REPOSITORY).stderr)


def test_case_ids_are_kept(cases):
    """Add new ids to the file. Never change or remove one."""
    pinned = Path(__file__).with_name("case_ids.txt").read_text().split()
    assert sorted(case["id"] for case in cases) == pinned


def test_every_case_has_a_title(cases):
    assert [case["id"] for case in cases if not case["title"].endswith(".")] == []


def test_quick_covers_the_main_areas(cases):
    areas = {case["id"].partition("/")[0] for case in cases if case["quick"]}
    assert areas >= {"chat", "params", "tools", "streaming", "structured"}


def test_the_manual_lists_every_area(cases):
    manual = (REPOSITORY / "docs" / "checking.md").read_text().partition("## The cases")[2]
    listed = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\|[^|]+", manual, re.MULTILINE)))
    assert {case["id"].partition("/")[0] for case in cases} <= set(listed)


@pytest.mark.parametrize(
    ("case", "fault", "rule"),
    [
        (sdk.test_text, "stream-role-repeated", "stream.role-once"),
        (sdk.test_tool_call, "tools-index-missing", "tool-stream.index"),
        (sdk.test_pydantic_tool, "tools-arguments-last-brace-lost", "tool.strict-arguments"),
        (sdk.test_pydantic_format, "structured-markdown-fence", "structured.json"),
    ],
)
async def test_the_sdk_shows_what_a_fault_does_to_its_users(case, fault, rule):
    client = scripted_client(fault)
    assert await verdict(case, client, True) == rule
    assert all(finding.sdk for finding in client.log.findings if finding.rule == rule)


@pytest.mark.slow
def test_cases_that_all_ask_for_one_word_pass_alone(tmp_path):
    options = ["--provider=scripted", "--api=messages", "--case=delivery/parts*"]
    assert llmconform("check", *options, f"--out={tmp_path / 'run'}").returncode == 0


def test_the_manual_shows_the_example_as_it_is():
    example = (REPOSITORY / "examples" / "test_house.py").read_text()
    assert example in (REPOSITORY / "docs" / "python-api.md").read_text()


@pytest.mark.slow
def test_the_example_runs_under_llmconform_and_under_pytest(tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    options = ["--area", "house", "--provider", "scripted", "--out", "a"]
    llmconform("check", "examples", *options, cwd=tmp_path)
    assert summary_of(tmp_path / "a")["cases"]["pass"] == 3

    plugin = ["-p", "llmconform.suites.plugin", "--provider", "scripted:tools-id-empty"]
    result = run(sys.executable, "-m", "pytest", "examples", *plugin, "--out", "b", cwd=tmp_path)
    assert result.returncode == 1
    assert "tool.id" in {finding["rule"] for finding in summary_of(tmp_path / "b")["findings"]}


@pytest.mark.slow
def test_the_examples_rule_catches_another_model(tmp_path):
    reply = {"model": "cheap", "choices": [{"message": {"content": "Hi."}}]}
    script = f"""
import runpy
from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers.core.exchange import Exchange, Read, Request
runpy.run_path("examples/test_house.py")
request = Request("/chat/completions", {{"model": "dear"}})
print(judge(Reply(Exchange(request, 200, reads=[Read(0, {json.dumps(reply).encode()})]))))
"""
    assert "house.names-model" in run(sys.executable, "-c", script, cwd=REPOSITORY).stdout
