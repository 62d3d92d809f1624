import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.rules.judging import judge_each
from tests.harness.rules import faulty_responses
from tests.harness.rules.build import broken, fragments, head, more
from tests.harness.rules.faulty import FAULTY
from tests.harness.rules.legal import LEGAL

EXAMPLES = [
    pytest.param(rule, exchange, id=f"{rule}-{number}")
    for rule, exchanges in FAULTY.items()
    for number, exchange in enumerate(exchanges)
]


@pytest.mark.parametrize(("rule", "exchange"), EXAMPLES)
def test_one_fault_breaks_one_rule(rule, exchange):
    assert broken(exchange) == [rule]


@pytest.mark.parametrize("name", LEGAL)
def test_a_legal_reply_breaks_none(name):
    assert broken(LEGAL[name]) == []


def test_replies_judged_together_get_the_findings_that_each_gets_alone():
    exchanges = [*LEGAL.values(), *(each for group in FAULTY.values() for each in group)]
    alone = [judge(Reply(exchange), sdk=False) for exchange in exchanges]
    assert judge_each(map(Reply, exchanges), sdk=False) == alone


def test_two_faults_are_both_reported_worst_first_and_each_with_its_own_sdk_quote():
    exchange = fragments(head(), more(id="call_1"), head(1, "null", id="call_2"))
    repeated, empty = judge(Reply(exchange))
    assert (repeated.rule, repeated.level) == ("tool-stream.id-once", "must")
    assert (repeated.event, repeated.path) == (3, "choices[0].delta.tool_calls[0].id")
    assert repeated.exchange == exchange.id
    assert repeated.sdk == 'silently returns a call with the id "call_1call_1"'
    assert (empty.rule, empty.sdk) == ("tool.arguments-not-empty", None)


@pytest.mark.parametrize("name", faulty_responses.LEGAL)
def test_a_legal_response_breaks_none(name):
    assert broken(faulty_responses.LEGAL[name]) == []
