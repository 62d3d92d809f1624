"""Tools work only when a call that nothing forced comes back as a call, plain and streamed."""

import pytest

from llmconform.harness.results import Answer, CaseResult, Finding, Level, Outcome
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.criteria import feature_works, features_shown, model_score
from llmconform.reports.model.features import Health, feature_reports
from llmconform.suites import test_agent as agent
from llmconform.suites import test_tools as tools
from llmconform.suites.client.case_log import CaseEnded
from tests.support.commands import llmconform
from tests.support.runs import providers_of
from tests.support.scripted_client import scripted_client, verdict

PLAIN, STREAM = False, True


def result(*forms, call=True, unforced=True, findings=()):
    answers = [Answer("" if call else "digest", form, "words") for form in forms]
    shown = ["tools"] if call and unforced else []
    outcome = Outcome.FAIL if findings else Outcome.PASS
    fields = {"features": ["tools"], "answers": answers, "shown": shown, "findings": findings}
    return CaseResult("it", "tools/case", outcome, **fields)


@pytest.mark.parametrize(
    ("results", "works"),
    [
        ([result(PLAIN), result(STREAM)], True),
        ([result(PLAIN, unforced=False), result(STREAM, unforced=False)], False),
        ([result(PLAIN), result(STREAM, unforced=False)], False),
        ([result(STREAM), result(PLAIN, call=False)], False),
        ([result(PLAIN)], True),
        ([result(STREAM), result(PLAIN, STREAM, unforced=False)], True),
    ],
)
def test_each_form_that_was_run_needs_an_unforced_call(results, works):
    assert feature_works("tools", results) == works


def test_a_weak_model_beside_another_features_fault_does_not_make_tools_broken():
    elsewhere = [Finding("sse.done", Level.MUST, "no end")]
    reports = feature_reports([result(STREAM, unforced=False, findings=elsewhere)], [])
    assert reports["tools"].cell.health is Health.NOT_SHOWN


@pytest.mark.parametrize("stream", [PLAIN, STREAM])
@pytest.mark.parametrize(
    ("switch", "outcome", "shown"),
    [
        ("", "pass", ["tools"]),
        ("weak-model", "pass", []),
        ("tools-wrong-parser", "tool.call-parsed", []),
    ],
)
async def test_an_agents_round_trip_tries_the_parser(switch, outcome, shown, stream):
    client = scripted_client(switch)
    assert await verdict(agent.test_round_trip, client, stream) == outcome
    assert features_shown(["tools"], client.log.replies) == shown


async def test_the_model_is_not_blamed_for_a_call_that_was_not_parsed():
    client = scripted_client("tools-wrong-parser")
    with pytest.raises(CaseEnded, match="the server did not parse the model's call"):
        await tools.test_auto(client, PLAIN)
    assert [finding.rule for finding in client.log.findings] == ["tool.call-parsed"]


@pytest.mark.parametrize("rule", [id for id, rule in RULES.items() if rule.level == Level.MODEL])
def test_every_slip_of_the_model_counts_in_its_score(rule):
    right = CaseResult("it", "a/1", Outcome.PASS, tests_model=True)
    wrong = CaseResult("it", "a/2", Outcome.PASS, findings=[RULES[rule].finding("wrong")])
    assert model_score([right, wrong]) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch", "selection", "status", "state"),
    [
        ("", "--quick", 0, "Works"),
        ("", "--case=tools/*[stream]", 0, "Works"),
        ("", "--case=tools/required-choice", 0, "Works"),
        ("tools-wrong-parser", "--case=tools/required-choice", 1, "Broken"),
        ("weak-model", "--quick", 1, "Not seen to work"),
        ("tools-wrong-parser", "--quick", 1, "Broken"),
        ("tools-markup-in-content", "--quick", 1, "Broken"),
    ],
)
def test_require_and_the_matrix_agree(switch, selection, status, state, tmp_path):
    options = (f"--provider=scripted:{switch}", selection, "--require=tools", "--out=run")
    done = llmconform("check", *options, cwd=tmp_path)
    cell = providers_of(Run.open(tmp_path / "run"))[0].features["tools"].state
    assert (done.returncode, cell.word) == (status, state)
    assert ("tools was never seen to work" in done.stdout) == bool(status)
    assert ("  MUST " in done.stdout) == (state == "Broken")


@pytest.mark.slow
def test_a_rerun_of_one_plain_case_still_shows_required_tools(tmp_path):
    options = ("--provider=scripted:tools-choice-required-ignored", "--quick", "--require=tools")
    llmconform("check", *options, "--out=first", cwd=tmp_path)
    done = llmconform("check", "--rerun=first", "--provider=scripted", "--out=again", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
