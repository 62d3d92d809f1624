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
