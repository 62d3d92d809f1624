"""A finding stands alone as a bug report, also if it takes several requests or has two sides."""

import re
import subprocess

import pytest

from llmconform.harness.store.run import Run
from llmconform.reports.model.findings import rule_reports
from tests.support.commands import REPOSITORY, llmconform
from tests.support.loopback import scripted, served
from tests.support.runs import providers_of


def occurrence(folder, rule):
    reports = rule_reports(providers_of(Run.open(folder)))
    return next(report for report in reports if report.id == rule).occurrences[0]


@pytest.mark.slow
def test_a_fault_of_many_requests_shows_the_two_that_were_compared(tmp_path):
    options = "--provider=scripted:prompt-system-dropped", "--case=chat/system-role[plain]"
    llmconform("check", *options, "--out=run", cwd=tmp_path)
    found = occurrence(tmp_path / "run", "prompt.complete")
    assert len(found.provider.checks[0].exchanges) > 20
    assert found.reproduction.script().count("curl ") == 2
    assert [row[0] for row in found.table.rows] == ["request.messages[0].content", "reply"]
    assert found.bug_report.startswith("### Part of a request never reaches the model\n")
    assert "in a message of the role system, 39 added words go uncounted" in found.bug_report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "case", "rule"),
    [
        ("responses-previous-ignored", "responses/previous-response", "responses.history-kept"),
        ("responses-retrieval-empty", "responses/retrieve", "responses.retrieved-whole"),
    ],
)
def test_curl_lines_for_stored_responses_work_after_a_restart(tmp_path, fault, case, rule):
    with served(scripted(fault)) as before:
        options = f"--provider={before}", "--api=responses", f"--case={case}"
        llmconform("check", *options, "--out=run", cwd=tmp_path)
    script = occurrence(tmp_path / "run", rule).reproduction.script()
    with served(scripted()) as after:
        done = subprocess.run(
            "sh", input=script.replace(before, after), capture_output=True, text=True
        )
    statuses = re.findall(r"HTTP/1.1 (\d+)", done.stdout)
    assert "$ID1" in script
    assert set(statuses) == {"200"}
    assert len(statuses) == script.count("curl ")


def test_a_gateways_finding_has_a_row_for_each_changed_field():
    reports = rule_reports(providers_of(Run.open(REPOSITORY / "tests/formats/gateway")))
    found = [one for report in reports for one in report.occurrences if one.broken.fields]
    assert found
    for one in found:
        assert (one.table.heads, len(one.table.rows)) == (
            ["Field", "Sent", "Arrived"],
            len(one.broken.fields),
        )
        assert all(sent != arrived for _, sent, arrived in one.table.rows)
