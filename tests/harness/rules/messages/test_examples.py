import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from tests.harness.rules.build import broken
from tests.harness.rules.messages.examples import LEGAL, SHARED


@pytest.mark.parametrize("name", LEGAL)
def test_a_legal_reply_breaks_none(name):
    assert broken(LEGAL[name]) == []


@pytest.mark.parametrize("rule", SHARED)
def test_a_rule_about_meaning_holds_here_too(rule):
    assert broken(SHARED[rule]) == [rule]


def test_a_shared_rule_speaks_the_apis_own_words():
    [finding] = judge(Reply(SHARED["finish.calls-have-reason"]))
    assert finding.message.startswith('expected stop_reason "tool_use" ')
    assert (finding.message[-10:], finding.path) == ('"end_turn"', "stop_reason")
