import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from tests.data.faults.corpus import LEGAL, REPORTED, exchange
from tests.harness.rules.build import broken


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_fault_breaks_the_rule_for_its_cause_and_no_other(name):
    [finding] = judge(Reply(exchange(name, "faulty")), sdk=False)
    assert finding.rule == REPORTED[name]["rule"]
    assert finding.gates(strict=True)


@pytest.mark.parametrize("name", REPORTED | LEGAL)
def test_twins_and_legal_replies_are_clean(name):
    failed_properly = name == "errors-midstream-unknown-sse-field"
    assert broken(exchange(name)) == ["sse.no-inband-error"] * failed_properly


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("stream-role-repeated", 'silently returns the role "assistantassistant'),
        ("stream-role-never-sent", "silently returns the role null"),
        ("stream-finish-reason-twice", 'silently returns the finish_reason "stop"'),
        ("errors-midstream-unknown-sse-field", "silently returns the finish_reason null"),
        ("tools-index-missing", "raises TypeError"),
        ("tools-index-starts-at-one", "raises IndexError"),
        ("tools-name-repeated", 'silently returns a call with the function.name "tide_heighttide'),
        ("tools-arguments-empty-string", 'silently returns the arguments "", which json.loads'),
        ("sse-no-blank-line-between-events", "raises AssertionError: assert"),
        ("usage-chunk-missing", "silently returns no usage"),
    ],
)
def test_the_finding_quotes_what_the_sdk_does(name, symptom):
    [finding] = judge(Reply(exchange(name, "faulty")))
    assert finding.sdk.startswith(symptom)


def test_a_fault_that_the_sdk_survives_quotes_nothing():
    [finding] = judge(Reply(exchange("sse-done-missing", "faulty")))
    assert finding.sdk is None
